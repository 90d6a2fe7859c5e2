import sys

from vllm.version import __version__


def main():
    command, *words = sys.argv[1:] or [""]
    if command == "serve":
        from vllm.serve import run

        return run(words, subcommand=True)
    if command in ("-v", "--version"):
        print(__version__)
    elif command in ("bench", "run-batch"):
        print("stand-in vllm", command, *words)
    elif command in ("", "-h", "--help"):
        print("usage: vllm [-h] [-v] {serve,bench,run-batch} ...")
    else:
        print(f"vllm: error: argument subparser: invalid choice: {command!r}", file=sys.stderr)
        return 2
    return 0


if __name__ == "__main__":
    sys.exit(main())
