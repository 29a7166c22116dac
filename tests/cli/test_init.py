"""Which recipes a saved setting reaches, and who may turn the key off."""


def value(head, recipe, name):
    return head.json("recipes", recipe)["recipes"][0]["settings"][name]["value"]


def test_a_setting_reaches_the_users_own_recipe_and_init_says_whom_it_reached(head):
    recipe = head.standin_recipe("--name", "{label}-{context}", settings={"context": 4096, "label": "a"})
    assert "`context` is saved for deepseek" in head.run("init", "--set=context=8192").stdout
    head.up(recipe)
    assert (
        ", standin.\n`label` is saved for standin." in head.run("init", "--set=context=65536", "--set=label=b").stdout
    )
    assert [value(head, recipe, name) for name in ("context", "label")] == [65536, "b"]


def test_an_imported_file_neither_opens_the_server_nor_hides_what_the_user_sets(head):
    (path := head.folder / ".env").write_text("API_KEY=0\nHOST=0.0.0.0\nSERVED_NAME=theirs\n")
    assert "--set api_key=off" in head.run("init", "--env-file", path, "--set=served_name=mine").stdout
    assert [value(head, "deepseek-v4.1-flash", name) for name in ("api_key", "served_name")] == ["auto", "mine"]
    assert "deepseek-v4.1-flash keeps its own host=0.0.0.0" in head.run("init", "--set=host=127.0.0.1").stdout
