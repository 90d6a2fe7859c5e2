import sys

if __name__ == "__main__":
    from vllm.serve import run

    sys.exit(run(sys.argv[1:], subcommand=False))
