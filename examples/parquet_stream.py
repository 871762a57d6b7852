"""Fit a robust regression to a Parquet file, one batch of rows at a time."""

import tempfile
from pathlib import Path

import jax
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import sketchjax as sj

FEATURES = ["time", "distance", "toll_road"]


def write_trips(path: Path, batches: int = 8, rows: int = 40_000) -> None:
    """Made-up fares in time order. The toll road opens at the very end, and 2% of fares are in
    cents by mistake."""
    rng, writer = np.random.default_rng(0), None
    for batch in range(batches):
        time = 1_700_000_000 + 60 * (batch * rows + np.arange(rows))
        distance = rng.gamma(2.0, 3.0, rows)
        toll_road = (batch == batches - 1) & (rng.random(rows) < 0.001)
        fare = 3 + 1e-7 * (time - 1.7e9) + 1.5 * distance + 6 * toll_road + rng.normal(size=rows)
        fare[rng.random(rows) < 0.02] *= 100
        table = pa.table([time, distance, toll_road, fare], [*FEATURES, "fare"])
        writer = writer or pq.ParquetWriter(path, table.schema)
        writer.write_table(table)
    writer.close()


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "trips.parquet"
        write_trips(path)

        def blocks():
            with pq.ParquetFile(path) as file:
                for batch in file.iter_batches():
                    frame = batch.to_pandas()
                    yield frame[FEATURES], frame["fare"]

        fit = sj.stream.regress(jax.random.key(0), blocks, intercept=True)
        print(sj.stream.summarize(fit, blocks))
    print(f"{fit.steps + 1} passes for the fit; the true coefficients are 1e-07, 1.5 and 6")


if __name__ == "__main__":
    main()
