"""How much throughput Triton gains from batching: python -m benchmarks.streams"""

import tempfile

from benchmarks.batch import labctl
from tests.small_models import MODEL


def main(duration="30s"):
    with tempfile.TemporaryDirectory() as folder:
        for options in ("", "--output-tokens 128"):
            result = labctl(
                folder,
                f"bench --model {MODEL} --engine triton --gpu local --concurrency 1,8 --duration {duration} {options}",
            )
            one, eight = (point["output_tokens_per_s"] for point in result[0]["runs"][0]["points"])
            print(f"{options or 'defaults'}: {one:.0f} tokens/s alone, {eight:.0f} at 8 streams: {eight / one:.1f} ×")


if __name__ == "__main__":
    main()
