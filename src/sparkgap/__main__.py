import gc


def main() -> None:
    # Imports make many objects and no garbage; looking for some, and again at exit, is a fifth of a short command.
    gc.set_threshold(200_000)
    from sparkgap import cli

    try:
        cli.main()
    finally:
        gc.freeze()


if __name__ == "__main__":
    main()
