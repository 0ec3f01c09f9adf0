"""pool5's commands. Each parses, calls one function and prints; heavy imports happen inside the commands."""

import json
import logging
import sys
from dataclasses import asdict
from typing import Any

import click

from stores.errors import Pool5Error

store_option = click.option("--store", default="store", show_default=True, metavar="DIR", help="The feature store.")
weights_option = click.option(
    "--weights", metavar="DIR", help="Take pretrained weights from this folder (see `download`), not from the hub."
)
device_option = click.option(
    "--device", type=click.Choice(["cpu", "cuda"]), help="Where to compute.  [default: the GPU if there is one]"
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")


class Commands(click.Group):
    """Prints the user's mistakes and the machine's faults as one message, with no traceback."""

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise  # click ends quietly, as `pool5 status | head` expects
        except (Pool5Error, OSError) as error:
            click.echo(f"Error: {error}", err=True)
            sys.exit(getattr(error, "exit_status", 1))


@click.group(cls=Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
def main() -> None:
    """Turn a crawl of images into a feature store, and train multimodal models from it."""
    log = logging.getLogger("pool5")
    log.handlers = [logging.StreamHandler()]
    log.setLevel(logging.INFO)
    log.propagate = False


@main.command()
@click.option(
    "--images",
    multiple=True,
    required=True,
    metavar="PATH",
    help="A folder, image, tar, zip, Parquet file, text file of paths, glob or s3:// URL. Repeatable.",
)
@store_option
@click.option(
    "--features",
    metavar="NAMES",
    help="Joined by commas: vgg16, resnet50, tags, inception, resnet50-flip, resnet18, resnet34, resnet101, "
    "resnet152.  [default: what the store has, or vgg16,resnet50,tags]",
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
    import pipeline

    def show(summary: pipeline.Summary) -> None:
        click.echo(json.dumps(asdict(summary)) if as_json else summary)

    try:
        show(pipeline.extract(**options))
    except pipeline.TooManySetAside as error:
        show(error.summary)
        raise


@main.command()
@click.argument("folder")
@click.option("--features", metavar="NAMES", help="Only what these feature sets need.  [default: all that is usual]")
def download(folder: str, features: str | None) -> None:
    """Fill a --weights folder, for a machine with no network."""
    from pipeline.registry import download

    for repo in download(folder, features):
        click.echo(f"{folder}/{repo}")


@main.command()
@store_option
@json_option
def status(store: str, as_json: bool) -> None:
    """Show what a store holds."""
    from stores.status import describe, status

    state = status(store)
    click.echo(json.dumps(state) if as_json else describe(state))


@main.command()
@store_option
@click.option("--repair", is_flag=True, help="Keep every sound row and drop the rest, for `extract` to compute again.")
def verify(store: str, repair: bool) -> None:
    """Check every checksum and the catalog."""
    from pipeline.repair import check

    click.echo(check(store, repair))


@main.command()
@store_option
def compact(store: str) -> None:
    """Merge the small shards that daily runs leave."""
    from stores.compact import compact

    result = compact(store)
    click.echo(f"{result.shards_before:,} shards are now {result.shards_after:,}.")


@main.command()
@click.argument("images", nargs=-1, required=True)
@store_option
def remove(images: tuple[str, ...], store: str) -> None:
    """Erase images' features and tags, for good."""
    from stores.remove import remove

    click.echo(f"Images removed: {remove(images, store):,}. Later runs will ignore them under any name.")


if __name__ == "__main__":
    main()
