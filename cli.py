"""pool5's commands. Each parses, calls one function and prints; heavy imports happen inside the commands."""

import atexit
import gc
import json
import logging
import os
import sys
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from models.registry import MODELS
from stores.errors import Pool5Error
from stores.logs import log_line

Command = Callable[..., None]

store_option = click.option("--store", default="store", show_default=True, metavar="DIR", help="The feature store.")
weights_option = click.option(
    "--weights", metavar="DIR", help="Take pretrained weights from this folder (see `download`), not from the hub."
)
device_option = click.option(
    "--device", type=click.Choice(["cpu", "cuda"]), help="Where to compute.  [default: the GPU if there is one]"
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")

COMMAND_GROUPS = {
    "Build a store": ("extract", "tag", "download"),
    "Look into a store": ("status", "report", "search", "duplicates", "export"),
    "Maintain a store": ("verify", "compact", "merge", "forget", "remove"),
    "Train and use a model": ("import", "train", "evaluate", "predict", "update", "compare"),
    "Label pairs for the possession model": ("candidates", "labels"),
}


class Commands(click.Group):
    """Lists the commands by job, and prints a user's mistake or a machine's fault as one message, with no traceback."""

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        width = max(map(len, self.commands))  # so that all the groups line up
        for title, names in COMMAND_GROUPS.items():
            rows = [(name.ljust(width), self.commands[name].get_short_help_str(sys.maxsize)) for name in names]
            with formatter.section(title):
                formatter.write_dl(rows)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise  # click ends quietly, as `pool5 status | head` expects
        except (Pool5Error, OSError) as error:
            click.echo(f"Error: {error}", err=True)
            sys.exit(getattr(error, "exit_status", 1))


class LogLines(logging.Formatter):
    """Puts the time before each line if standard error is a file."""

    def format(self, record: logging.LogRecord) -> str:
        return log_line(super().format(record))


def show(result: Any, as_json: bool) -> None:
    """Print a dataclass as JSON, or as its own text."""
    click.echo(json.dumps(asdict(result)) if as_json else result)


@click.group(cls=Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(package_name="pool5", prog_name="pool5")
def main() -> None:
    """Turn a crawl of images into a feature store, and train multimodal models from it."""
    log = logging.getLogger("pool5")
    log.handlers = [logging.StreamHandler()]
    log.handlers[0].setFormatter(LogLines())
    log.setLevel(logging.INFO)
    log.propagate = False


@main.command(context_settings={"allow_extra_args": True})
@click.option(
    "--images",
    multiple=True,
    required=True,
    metavar="PATH",
    help="A folder, image, tar, zip, Parquet or Arrow file, text file of paths, glob or s3:// URL. Repeatable.",
)
@store_option
@click.option(
    "--features",
    metavar="NAMES",
    help="Joined by commas: vgg16, resnet50, tags, inception, resnet50-flip, resnet18, resnet34, resnet101, "
    "resnet152; NAME-mean for a map's pooled vector; NAME=timm/MODEL or NAME=FOLDER for any timm model, with :map "
    "for its last map.  [default: what the store has, or vgg16,resnet50,tags]",
)
@device_option
@weights_option
@click.option(
    "--dtype",
    type=click.Choice(["float16", "uint8"]),
    help="How 7x7 maps are stored; uint8 halves them.  [default: as the store has them, or float16]",
)
@click.option("--workers", type=click.IntRange(1), help="Start this many Dask workers.  [default: one per GPU]")
@click.option("--scheduler", metavar="ADDRESS", help="Use the workers of this Dask scheduler.")
@click.option("--shard", metavar="I/N", help="Take only part I of N of the input, counting from 0. See `merge`.")
@click.option("--metadata", metavar="NAMES", help="The crawl's fields to keep beside key, url and caption.")
@click.option("--dry-run", is_flag=True, help="Give the counts and the disk needed, and change nothing.")
@click.option(
    "--max-set-aside",
    type=click.FloatRange(0, 1),
    default=0.5,
    show_default=True,
    metavar="SHARE",
    help="Exit with status 1 when more than this share of the new files is set aside.",
)
@json_option
def extract(as_json: bool, **options: Any) -> None:
    """Compute the features of every new or changed image."""
    if extra := click.get_current_context().args:  # most often a pattern that the shell has expanded
        raise click.UsageError(
            f"Unexpected argument {extra[0]}. To name several files, repeat --images, or put a pattern in quotes: "
            "--images 'crawl/{00000..00009}.tar' or --images 'crawl/*.tar'."
        )
    import pipeline
    from pipeline.execution.imports import stop_arrow_importing_pandas

    stop_arrow_importing_pandas()

    try:
        show(pipeline.extract(**options), as_json)
    except (pipeline.TooManySetAside, pipeline.Interrupted) as error:
        show(error.summary, as_json)
        raise


@main.command()
@click.argument("folder")
@click.option("--features", metavar="NAMES", help="Only what these feature sets need.  [default: all that is usual]")
def download(folder: str, features: str | None) -> None:
    """Download the weights for a machine with no network."""
    from pipeline.specs import download

    for repo in download(folder, features):
        click.echo(f"{folder}/{repo}")


@main.command()
@store_option
@json_option
def status(store: str, as_json: bool) -> None:
    """Show what a store holds."""
    from stores.upkeep.status import describe, status

    state = status(store)
    click.echo(json.dumps(state) if as_json else describe(state))


@main.command()
@store_option
@click.option("--repair", is_flag=True, help="Keep every sound row, and set damaged files aside in the store.")
def verify(store: str, repair: bool) -> None:
    """Check every checksum and the catalog."""
    from pipeline.repair import check

    click.echo(check(store, repair))


@main.command()
@store_option
def compact(store: str) -> None:
    """Merge the small shards that daily runs leave."""
    from stores.upkeep.compact import compact

    result = compact(store)
    click.echo(f"{result.shards_before:,} shards are now {result.shards_after:,}.")


@main.command()
@click.argument("images", metavar="IMAGE...", nargs=-1)
@click.option("--from-file", metavar="FILE", help="A text file with one IMAGE on each line, or - for standard input.")
@click.option("--dry-run", is_flag=True, help="Show what would be erased, and change nothing.")
@store_option
@json_option
def remove(as_json: bool, **options: Any) -> None:
    """Erase images from the store, and keep them out for good.

    An IMAGE is the end of a path in the store, a URL of the crawl, a picture on disk, or a content hash.
    """
    from pipeline.remove import remove

    show(remove(**options), as_json)


@main.command()
@click.option("--source", multiple=True, metavar="PATH", help="Rows of this folder, archive or prefix. Repeatable.")
@click.option("--before", metavar="DATE", help="Rows first seen before this day or time, in UTC unless it has a zone.")
@click.option("--missing", is_flag=True, help="Rows of files that have gone.")
@click.option("--dry-run", is_flag=True, help="Show what would be dropped and freed, and change nothing.")
@store_option
@json_option
def forget(as_json: bool, **options: Any) -> None:
    """Drop old files from the catalog, and free their space.

    A file must meet every option that is given. A later `extract` may add it again; `remove` prevents that.
    """
    from pipeline.forget import forget

    show(forget(**options), as_json)


@main.command()
@click.argument("others", metavar="OTHER_STORE...", nargs=-1, required=True)
@store_option
@json_option
def merge(others: tuple[str, ...], store: str, as_json: bool) -> None:
    """Copy the contents of other stores into this one."""
    from pipeline.merge import merge

    show(merge(others, store), as_json)


@main.command()
@click.option("--out", required=True, metavar="PLACE", help="FILE.parquet, a folder or s3://PREFIX.")
@click.option("--features", metavar="NAMES", help="The feature sets to write.  [default: all]")
@click.option("--run", metavar="ID|last", help="Only the files that this run found new.")
@click.option("--since", metavar="DATE", help="Only files first seen from this day or time on.")
@store_option
@json_option
def export(as_json: bool, **options: Any) -> None:
    """Write paths, metadata, vectors and tags as Parquet."""
    from stores.upkeep.export import export

    show(export(**options), as_json)


@main.command()
@store_option
@click.option("--out", default="report.html", show_default=True, metavar="FILE.html", help="Where to write the page.")
def report(store: str, out: str) -> None:
    """Write one self-contained HTML page about the store."""
    from pipeline.report import report

    click.echo(f"Wrote {report(store, out)}")


@main.command()
@click.option("--out", required=True, metavar="FILE.parquet", help="Where to write content_hash and cluster.")
@click.option("--threshold", type=float, metavar="COSINE", help="Higher joins fewer pictures.  [default: 0.8]")
@store_option
def duplicates(out: str, threshold: float | None, store: str) -> None:
    """Find resized, recompressed and lightly cropped copies."""
    from pipeline.duplicates import describe, duplicates

    click.echo(f"{describe(duplicates(store, out, threshold))}\nWrote {out}")


@main.command()
@click.option(
    "--vocabulary",
    default="default",
    show_default=True,
    metavar="FILE",
    help="Your labels: one a line, or a table with a `label` column. Or one of pool5's own: default, default-0.1.",
)
@store_option
@weights_option
def tag(vocabulary: str, store: str, weights: str | None) -> None:
    """Tag the stored images with your own labels.

    Without --vocabulary, it moves the default tags to pool5's current vocabulary.
    """
    from pipeline.retag import retag

    click.echo(retag(store, vocabulary, weights).describe())


@main.command()
@click.argument("text", nargs=-1)
@click.option("--like", metavar="IMAGE", help="An image file, or an image in the store, in place of TEXT.")
@click.option("--top", default=10, show_default=True, type=click.IntRange(min=1), help="How many images to list.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
@store_option
@weights_option
def search(text: tuple[str, ...], like: str | None, top: int, as_json: bool, store: str, weights: str | None) -> None:
    """List the images closest to TEXT, or to another image."""
    from pipeline.search import search

    hits = search(store, " ".join(text) if text else None, like, top, weights)
    click.echo(json.dumps([hit._asdict() for hit in hits]) if as_json else "\n".join(hit.describe() for hit in hits))


def reading_options(command: Command) -> Command:
    """How a table's file is read."""
    column = click.option(
        "--column",
        "columns",
        multiple=True,
        metavar="OURS=THEIRS",
        callback=lambda *arguments: key_values(*arguments) or None,
        help="Read the table's column THEIRS as OURS; OURS= reads none for it. Repeatable.",
    )
    encoding = click.option("--encoding", metavar="NAME", help="The text's encoding.  [default: UTF-8]")
    return column(encoding(command))


def picture_options(command: Command) -> Command:
    """How a table is read and its image references are bound, for every command that reads a table."""
    root = click.option("--images-root", metavar="PATH", help="The crawl or folder that the table's pictures are from.")
    missing = click.option(
        "--missing-images",
        type=click.Choice(["error", "mask"]),
        help="What to do about a picture that was never extracted.  [default: error]",
    )
    return store_option(root(missing(reading_options(command))))


def training_options(command: Command) -> Command:
    for option in (
        click.option("--set", "settings", multiple=True, metavar="KEY=VALUE", callback=key_values, help="Any setting."),
        click.option("--config", "config_file", metavar="FILE", help="Settings, as TOML or JSON."),
        click.option("--folds", type=click.IntRange(2), help="Measure by k-fold cross-validation."),
        click.option("--vectors", multiple=True, metavar="FILE", help="A GloVe file, for possession. Repeatable."),
        click.option("--preset", type=click.Choice(["default", "paper"]), help="paper: the model as it was published."),
        weights_option,
        device_option,
        picture_options,
        click.option("--data", metavar="FILE", help="The table.  [default: the one imported into the store]"),
        click.argument("model", type=click.Choice(list(MODELS))),
    ):
        command = option(command)
    return command


def key_values(context: click.Context, option: click.Parameter, values: tuple[str, ...]) -> dict[str, Any]:
    for value in values:
        if "=" not in value:
            raise click.BadParameter(f"{value!r} is not of the form key=value.")
    return dict(value.split("=", 1) for value in values)


def given(options: dict[str, Any]) -> dict[str, Any]:
    """The options that were given, with --vectors and --folds among the settings."""
    if vectors := options.pop("vectors", None):
        if options["model"] != "possession":
            raise click.UsageError(f"{options['model']} reads no word vectors. Leave out --vectors.")
        options["settings"]["vectors"] = [os.path.abspath(path) for path in vectors]
    if folds := options.pop("folds", None):
        options["settings"]["folds"] = folds
    return {name: value for name, value in options.items() if value is not None}


def tune_process() -> None:
    """Settings for the whole process, which a command that runs a model may make and a library may not."""
    # torch's idle threads spin for milliseconds by default. On a shared machine that takes the core from the thread
    # that they are waiting for. It is read when torch loads.
    os.environ.setdefault("GOMP_SPINCOUNT", "2000")
    # Full garbage collections walk all of torch and every word list, for seconds in all, and again at exit.
    gc.set_threshold(10_000)
    atexit.register(gc.freeze)


@main.command("import")
@click.argument("kind", type=click.Choice(["posts", "questions", "pairs"]))
@click.argument("source", metavar="FILE")
@click.option(
    "--format",
    type=click.Choice(["table", "twitter", "stackexchange"]),
    default="table",
    show_default=True,
    help="table: CSV, TSV, Excel, JSON Lines or Parquet. twitter: API JSON Lines. stackexchange: a dump's Posts.xml.",
)
@picture_options
@click.option("--replace", is_flag=True, help="Drop all the rows imported before, not just those with the same id.")
def import_(**options: Any) -> None:
    """Add a table of posts, questions or pairs to the store."""
    from pipeline.execution.imports import stop_arrow_importing_pandas
    from stores.tables import import_table

    stop_arrow_importing_pandas()
    click.echo(import_table(**options))


@main.command()
@training_options
@click.option("--variant", metavar="NAME", help="An ablation or comparison from the model's paper.")
@click.option("--seed", type=click.IntRange(0), help="[default: 0]")
@click.option(
    "--refit/--no-refit", default=None, help="Finish by training on all rows.  [default: on, unless --preset paper]"
)
@click.option("--out", metavar="RUN", help="The run folder.  [default: a new one under runs/]")
def train(**options: Any) -> None:
    """Train a model and measure it on held-out rows. The same command resumes an interrupted run."""
    tune_process()
    from models import train
    from models.runs.folder import held_out

    folder = train(**given(options)).folder
    click.echo(f"On the test part:\n{held_out(folder).summary()}\nSaved {folder}; see {folder / 'report.html'}")


@main.command()
@click.argument("run")
@click.option("--data", required=True, metavar="FILE", help="The new rows, with their labels.")
@click.option("--out", metavar="RUN", help="The new run folder.  [default: a new one under runs/]")
@click.option("--earlier", metavar="FILE", help="RUN's own rows, if it must be trained again and has not kept them.")
@picture_options
@device_option
@weights_option
def update(**options: Any) -> None:
    """Add new rows to a trained run, in a new run folder. A model that cannot be updated is trained again."""
    tune_process()
    from models.training.update import describe, update

    click.echo(describe(update(**given(options))))


@main.command()
@click.argument("run")
@click.option("--data", metavar="FILE", help="Labelled rows.  [default: show the results on the run's test part]")
@picture_options
@device_option
@weights_option
@json_option
def evaluate(
    run: str, data: str | None, store: str, device: str | None, weights: str | None, as_json: bool, **binding: Any
) -> None:
    """Measure a trained run beside the baselines."""
    from models.runs.folder import held_out

    if data is None:
        if given(binding):
            raise click.UsageError(
                "--column, --encoding, --images-root and --missing-images apply to --data. Give it, or leave them out."
            )
        result = held_out(run)
    else:
        tune_process()
        from models import load

        result = load(run, store, device=device, weights=weights, progress=True).evaluate(data, **given(binding))
    click.echo(json.dumps(result.to_json()) if as_json else result)


@main.command()
@click.argument("run")
@click.option("--data", required=True, metavar="FILE", help="The rows to predict for.")
@click.option("--out", required=True, metavar="FILE", help="Where to write: .jsonl, .parquet or .csv.")
@click.option("--top", default=5, show_default=True, type=click.IntRange(1), help="How many users or experts to list.")
@click.option("--exclude", multiple=True, metavar="USERS", help="Never list these, joined by commas. Repeatable.")
@click.option("--exclude-file", metavar="FILE", help="A file of users never to list, one on each line.")
@picture_options
@device_option
@weights_option
def predict(
    run: str, data: str, out: str, top: int, store: str, device: str | None, weights: str | None, **binding: Any
) -> None:
    """Write a trained run's predictions for a table."""
    from stores.tables.writer import check_output, write_rows

    check_output(out, source=data)
    tune_process()
    from models import load
    from stores.lists import read_list
    from stores.names import split_names

    excluded = split_names(",".join(binding.pop("exclude")))
    if file := binding.pop("exclude_file"):
        excluded += read_list(file, "user")
    trained = load(run, store, device=device, weights=weights, progress=True)
    rows = trained.predict(data, top, exclude=excluded, **given(binding))
    write_rows(rows, out, trained.model.columns)
    click.echo(f"Wrote {len(rows):,} rows to {out}")


@main.command()
@training_options
@click.option("--variant", "variants", multiple=True, metavar="NAME", help="A variant to train. Repeatable.")
@click.option("--sweep", "sweeps", multiple=True, metavar="KEY=V1,V2", help="Values of a setting to try. Repeatable.")
@click.option("--seeds", default=3, show_default=True, type=click.IntRange(1), help="Runs of each.")
@click.option("--metric", "metrics", multiple=True, metavar="NAME", help="Show only this metric. Repeatable.")
@click.option("--out", type=click.Path(path_type=Path), metavar="DIR", help="Keep the runs here.")
@json_option
def compare(as_json: bool, out: Path | None, **options: Any) -> None:
    """Compare variants or settings over several seeds."""
    tune_process()
    from models.compare import compare

    result = compare(out=out, **given(options))
    click.echo(json.dumps(result.rows) if as_json else result)


@main.command()
@click.option("--data", required=True, metavar="FILE", help="Posts, with post_id and text.")
@click.option("--out", required=True, metavar="FILE.csv", help="The sheet to write.")
@click.option("--root", "roots", multiple=True, metavar="SYNSET", help="A WordNet root for possessees. Repeatable.")
@reading_options
def candidates(data: str, out: str, roots: tuple[str, ...], **reading: Any) -> None:
    """Write a sheet to label, of the objects that posts name."""
    from models.possession.labelling import write_candidates

    click.echo(f"Wrote {write_candidates(data, out, roots, **reading):,} pairs to {out}")


@main.command()
@click.argument("sheets", metavar="[SHEET]...", nargs=-1)
@click.option("--data", required=True, metavar="FILE", help="The posts that `candidates` was given.")
@click.option("--out", metavar="FILE", help="The pairs table to write: .parquet or .jsonl.")
@click.option("--disputes", metavar="FILE.csv", help="Write the pairs that the sheets disagree on as a new sheet.")
@click.option("--settled", metavar="SHEET", help="A sheet whose labels overrule the others.")
@reading_options
@json_option
def labels(sheets: tuple[str, ...], data: str, out: str | None, as_json: bool, **options: Any) -> None:
    """Turn labelled sheets into a pairs table.

    It prints the labels' distribution and agreement. With no sheet, it prints the distribution of those in --data.
    """
    from models.possession.labelling import join_labels

    summary = join_labels(sheets, data, out, **options)
    show(summary, as_json)
    if out and not as_json:
        click.echo(f"Wrote {summary.pairs:,} labelled pairs to {out}")


if __name__ == "__main__":
    main()
