import gc
import os


def main() -> None:
    # Imports make many objects and no garbage; looking for some, and again at exit, is a fifth of a short command.
    gc.set_threshold(200_000)
    # pydantic would search every installed package for plugins. Only this process sees the variable, and no engine.
    os.environ["PYDANTIC_DISABLE_PLUGINS"] = "1"
    os.unsetenv("PYDANTIC_DISABLE_PLUGINS")
    from sparkgap import cli

    try:
        cli.main()
    finally:
        gc.freeze()


if __name__ == "__main__":
    main()
