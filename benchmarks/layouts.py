"""An 8 GB Llama to other layouts at TP 4, against our own plain split of it."""

from benchmarks.measuring import benchmark, convert, interleave, make_source, on_disk, print_race


def main() -> None:
    with benchmark(__doc__, layers=16) as (folder, arguments):
        source, out = make_source(folder / "llama", arguments.layers), folder / "out"
        contenders = {
            f"`{layout}`": on_disk(convert(source, out, "--tp=4", f"--layout={layout}"), [source], out)
            for layout in ("hf", "vllm", "megatron")
        }
        print_race("From `hf` to", interleave(contenders, arguments.repeats), 1.25)


if __name__ == "__main__":
    main()
