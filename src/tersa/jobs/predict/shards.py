"""`predict --ray`: the images in shards, which Ray Data hands to workers. Each shard is a file, written whole.

So a shard that is tried twice, or a job that is resumed, neither loses a row nor repeats one.
"""

import io
import json
import logging
import os
import re
import shutil
import site
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any

from tersa.data.stream import PAUSE_SECONDS, Stream
from tersa.deploy.atomic import locked, write_file
from tersa.deploy.resume import earlier_work
from tersa.errors import TersaError, first_line
from tersa.jobs.predict.formats import FORMATS, find_format
from tersa.jobs.predict.journal import check_run, partial_name, run_line
from tersa.jobs.predict.predictor import Predictor
from tersa.progress import notice, track
from tersa.resources import default_threads, environment
from tersa.tasks.base import Row

SHARD_IMAGES, SHARD_ATTEMPTS = 256, 3
RUN, ATTEMPTS = ".run.json", ".attempts"
OUR_NAMES = re.compile(rf"\.?part-\d+\.(csv|jsonl|npy).*|{re.escape(RUN)}")
SHARED = "Every machine must see the model, the images and the output under the same paths."


def find_ray() -> Any:
    """Imports Ray Data, with its usage reports off."""
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    try:
        import_module("ray.data")
    except ImportError as error:
        raise TersaError("--ray needs Ray Data. Run: pip install 'tersa[ray]'") from error
    return import_module("ray")


def predict_in_shards(
    address: str, folder: Path, files: list[Path], output: Path, options: Row, run: Row, resume: bool, force: bool
) -> Iterator[Row]:
    """Yields the `file` of each shard, with its `images` and those `skipped`. `options` are the Predictor's."""
    ray = find_ray()
    partial = partial_name(output)
    suffix = output.suffix.lower()
    with locked(output):
        _check_ours(output)
        _start(partial, run, resume, force)
        shards = {
            partial.absolute() / f"part-{start // SHARD_IMAGES:05}{suffix}": files[start : start + SHARD_IMAGES]
            for start in range(0, len(files), SHARD_IMAGES)
        }
        # As JSON, which carries a name that is not valid Unicode.
        left = [
            {"shard": json.dumps([str(path), str(Path.cwd()), list(map(str, own))])}
            for path, own in shards.items()
            if not path.exists()
        ]
        for attempts in partial.glob(f"*{ATTEMPTS}"):
            attempts.unlink()
        if left:
            yield from _on_cluster(ray, address, left, folder.absolute(), options)
        if missing := next((path for path in shards if not path.exists()), None):
            raise TersaError(f"A worker wrote {missing}, but it is not here. {SHARED}")
        if not any(path.stat().st_size for path in shards):
            shutil.rmtree(partial)
            raise TersaError(f"None of the {len(files)} images can be read.")
        _check_ours(output)
        shutil.rmtree(output, ignore_errors=True)
        for path in [path for path in partial.iterdir() if path.name != RUN and not path.stat().st_size]:
            path.unlink()
        partial.rename(output)
        (output / RUN).unlink()


def _check_ours(folder: Path) -> None:
    if folder.exists() and not (folder.is_dir() and all(OUR_NAMES.fullmatch(path.name) for path in folder.iterdir())):
        raise TersaError(f"{folder} is not a folder of Tersa's shards, so it is kept. Choose another name.")


def _start(partial: Path, run: Row, resume: bool, force: bool) -> None:
    _check_ours(partial)
    if resume and (partial / RUN).exists():
        check_run(partial / RUN, run)
    elif any(partial.glob("part-*")) and not force:
        raise earlier_work(partial)
    else:
        shutil.rmtree(partial, ignore_errors=True)
        write_file(partial / RUN, run_line(run))


def _on_cluster(ray: Any, address: str, shards: list[Row], folder: Path, options: Row) -> Iterator[Row]:
    with connected(ray, address):
        threads = options["threads"] or 1
        cores = [int(node["Resources"].get("CPU", 0)) for node in ray.nodes() if node["Alive"]]
        if threads > max(*cores, 1):
            raise TersaError(f"No machine of the cluster has {threads} cores for a worker. Lower --threads.")
        context = ray.data.DataContext.get_current()
        context.enable_progress_bars = context.print_on_execution_start = False
        workers = min(max(sum(count // threads for count in cores), 1), len(shards))
        results = ray.data.from_items(shards, override_num_blocks=len(shards)).map(
            Worker,
            fn_constructor_args=(str(folder), options | {"threads": threads}),
            compute=ray.data.ActorPoolStrategy(size=workers, max_tasks_in_flight_per_actor=1),
            num_cpus=threads,
        )
        for _, row in zip(track(shards, "Predicting, in shards"), results.iter_rows(), strict=True):
            if "error" in (done := json.loads(row["done"])):
                raise TersaError(done["error"])
            for note in done.pop("notes"):
                notice(note, always=True)
            yield done


@contextmanager
def connected(ray: Any, address: str) -> Iterator[None]:
    """A program that is connected already stays so."""
    if ray.is_initialized():
        yield
        return
    logging.getLogger("ray.data").setLevel(logging.ERROR)
    quiet = {"log_to_driver": False, "logging_level": logging.ERROR}
    with tempfile.TemporaryDirectory() as home:
        try:
            if address == "local":
                # With no such file at home, Ray asks the cloud providers' addresses where it runs, reporting or not.
                Path(home, "ray_bootstrap_config.yaml").write_text("{}")
                with environment(HOME=home, PYTHONUSERBASE=site.getuserbase()):
                    ray.init("local", num_cpus=default_threads(), include_dashboard=False, **quiet)
            else:
                ray.init(address, **quiet)
        except (OSError, ValueError, RuntimeError) as error:
            raise TersaError(f"Could not reach Ray at {address}: {first_line(error)[:200]}") from error
        try:
            yield
        finally:
            ray.shutdown()


class Worker:
    """A user's mistake comes back as a value. As an exception, Ray would try again, and bury the message."""

    def __init__(self, folder: str, options: Row) -> None:
        self.folder, self.options = folder, options
        self.predictor: Predictor | None = None

    def __call__(self, item: Row) -> Row:
        path, directory, names = json.loads(item["shard"])
        try:
            return {"done": json.dumps(self.attempt(Path(path), Path(directory), names))}
        except (TersaError, OSError) as error:
            return {"done": json.dumps({"error": f"On a worker: {error}"})}

    def attempt(self, path: Path, directory: Path, names: list[str]) -> Row:
        """Ray hands on a dead worker's shard without end, so a file beside it counts the attempts, a byte for each."""
        files, attempts = [directory / name for name in names], path.with_name(f".{path.name}{ATTEMPTS}")
        for needed in Path(self.folder), path.parent / RUN, files[0].parent:
            if not needed.exists():
                raise TersaError(f"{needed} does not exist. {SHARED}")
        cause = "its worker died"
        while (made := attempts.stat().st_size if attempts.exists() else 0) < SHARD_ATTEMPTS:
            attempts.write_bytes(bytes(made + 1))
            try:
                done = self.write(path, files, names)
            except OSError as error:
                cause = first_line(error)
                time.sleep(PAUSE_SECONDS)
            else:
                attempts.unlink()
                return done
        raise TersaError(
            f"The shard from {names[0]} to {names[-1]} failed {made} times, as {cause}. Check those images, the "
            "storage and the workers' memory, and then add --resume."
        )

    def write(self, path: Path, files: list[Path], names: list[str]) -> Row:
        self.predictor = predictor = self.predictor or Predictor(self.folder, **self.options)
        stream, answers = Stream(files, predictor._preprocess, all_may_fail=True), []
        for position, output, drafted in predictor._runner.outputs(stream):
            answer = predictor._answering(files[position], position, output, drafted)
            answers.append(answer._replace(rows=[row | {"file": names[position]} for row in answer.rows]))
        if not (form := find_format(path)).holds_rows:
            rows = (answer._replace(rows=form.beside(answer.rows)) for answer in answers)
            text = b"".join(FORMATS[".csv"].encode(answer, not number) for number, answer in enumerate(rows))
            write_file(path.with_suffix(".csv"), text)
        content = io.BytesIO(b"".join(form.encode(answer, not number) for number, answer in enumerate(answers)))
        if answers:
            form.finish(content, len(answers), answers[0].output.shape)
        write_file(path, content.getvalue())
        notes = [*(f"Skipped: {cause}" for cause in stream.skipped), *stream.warnings]
        return {"file": path.name, "images": len(answers), "skipped": len(stream.skipped), "notes": notes}
