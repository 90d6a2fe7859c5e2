"""`vllm run-batch` from 0.33 on: it writes as it goes."""

from vllm.batch_runner import AsyncEngine, answer


async def build_endpoint_registry(engine, args):
    return {"engine": engine}


async def run_one_request(line, registry):
    return await answer(registry["engine"], line)


async def run_batch(engine, args, lines):
    registry = await build_endpoint_registry(engine, args)
    with open(args.output_file, "w", encoding="utf-8") as file:
        for line in filter(str.strip, lines):
            print((await run_one_request(line, registry)).model_dump_json(), file=file)


async def main(args):
    with open(args.input_file, encoding="utf-8") as lines:
        await run_batch(AsyncEngine(args), args, lines)
