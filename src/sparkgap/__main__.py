import gc


def main() -> None:
    # Imports make many objects and no garbage; looking for some, and again at exit, is a fifth of a short command.
    gc.set_threshold(200_000)
    try:
        from sparkgap import cli

        cli.main()
    except KeyboardInterrupt:  # Typer ends like this too, once it has loaded.
        raise SystemExit(130) from None
    finally:
        gc.freeze()


if __name__ == "__main__":
    main()
