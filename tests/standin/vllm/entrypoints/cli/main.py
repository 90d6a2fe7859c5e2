import sys

from vllm.version import __version__


def main():
    command, *words = sys.argv[1:] or [""]
    if command == "serve":
        from vllm.serve import run

        return run(words, subcommand=True)
    if command == "run-batch":
        import asyncio
        import importlib

        from vllm.batch_runner import parse
        from vllm.release import since

        place = "launchers" if since("0.33") else "openai"
        return asyncio.run(
            importlib.import_module(f"vllm.entrypoints.{place}.run_batch").main(parse(words))
        )
    if command in ("-v", "--version"):
        print(__version__)
    elif command == "bench":
        print("stand-in vllm", command, *words)
    elif command in ("", "-h", "--help"):
        print("usage: vllm [-h] [-v] {serve,bench,run-batch} ...")
    else:
        print(f"vllm: error: argument subparser: invalid choice: {command!r}", file=sys.stderr)
        return 2
    return 0


if __name__ == "__main__":
    sys.exit(main())
