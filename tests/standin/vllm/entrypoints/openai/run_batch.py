"""`vllm run-batch` up to 0.32: it reads all, answers all and then writes."""

import asyncio

from vllm.batch_runner import AsyncEngine, answer


async def read_file(path):
    with open(path, encoding="utf-8") as file:
        return file.read()


async def write_file(path, rows, folder):
    with open(path, "w", encoding="utf-8") as file:
        file.writelines(row.model_dump_json() + "\n" for row in rows)


async def run_batch(engine, args):
    lines = (await read_file(args.input_file)).strip().split("\n")
    rows = await asyncio.gather(*(answer(engine, line) for line in lines if line.strip()))
    await write_file(args.output_file, rows, args.output_tmp_dir)


async def main(args):
    await run_batch(AsyncEngine(args), args)
