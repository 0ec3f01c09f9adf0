"""`embed` gives what `extract` stores."""

import functools
import io
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps

import pipeline
from benchmarks.reference import cosines
from pipeline.networks.engine import Engine
from pipeline.tags import vocabulary
from stores import FeatureStore, InputError
from tests.pipeline import oddities
from tests.pipeline.networks.own_models import assert_matches_timm, save_model
from tests.pipeline.pictures import encode, jpeg, scene, write


@pytest.fixture(scope="module")
def embed(tiny_weights):
    yield functools.partial(pipeline.embed, weights=tiny_weights, device="cpu")
    pipeline.unload()


def resnet(embed, *images):
    return embed(images, "resnet50")["resnet50"]


def test_odd_files_get_the_features_and_the_reasons_that_extract_gives(embed, extract, tmp_path):
    sound = oddities.plain_jpegs() | oddities.other_pictures()
    files = {name: data for name, (data, _) in (sound | oddities.refused_by_the_decoder()).items()}
    files |= {"cut": jpeg(0)[:900], "empty": b"", "page": b"<html>404</html>"}
    crawl = write(tmp_path / "crawl", files)
    store = FeatureStore(extract(crawl, features="resnet50,vgg16-mean,tags").store)
    paths = [crawl / name for name in sound]
    found = embed(
        [path if number % 2 else path.read_bytes() for number, path in enumerate(paths)], recipes=store.recipes
    )
    assert found.keys() == store.recipes.keys() and found["tags"] == store.tags(paths)
    for name in ("resnet50", "vgg16-mean", "siglip"):
        assert found[name].dtype == np.float16 and np.array_equal(found[name], store.features(name, paths))
    for name in files.keys() - sound.keys():
        with pytest.raises(pipeline.UnusableImage) as error:
            embed([jpeg(0), crawl / name], recipes=store.recipes)
        assert (error.value.index, error.value.reason) == (1, store.resolve([crawl / name])[0].reason)


def test_a_pil_image_is_the_picture_that_its_file_shows(embed):
    pictures = oddities.plain_jpegs() | oddities.other_pictures()
    names = ["exif 6", "turned PNG", "turned WEBP", "turned TIFF", "turned HEIF", "turned AVIF", "profile JPEG", "CMYK"]
    files = [pictures[name][0] for name in (*names, "alpha PNG", "keyed GIF", "16-bit PNG")]
    expected = resnet(embed, *files)
    opened = [Image.open(io.BytesIO(data)) for data in files]
    assert cosines(resnet(embed, *opened), expected).min() > 0.9995
    for images in ([image.copy() for image in opened], [ImageOps.exif_transpose(image) for image in opened], opened):
        assert cosines(resnet(embed, *images), expected).min() > 0.9995


def test_a_pil_image_that_was_drawn_on_counts_as_it_now_is(embed):
    image = Image.open(io.BytesIO(jpeg(0)))
    image.paste("red", (0, 0, 80, 80))
    mixed = resnet(embed, jpeg(0), image, encode(image.copy(), "PNG"))
    assert np.array_equal(mixed[1], mixed[2]) and not np.array_equal(mixed[0], mixed[1])


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: Image.open(io.BytesIO(oddities.refused_by_the_screen()["half zeros JPEG"][0])), "truncated"),
        (lambda: Image.new("RGB", (0, 5)), "empty"),
        (lambda: "no such.jpg", "could not be read"),
        (lambda: ".", "no ordinary file"),
        (lambda: np.zeros((8, 8, 3), np.uint8), "ndarray"),
    ],
)
def test_what_is_no_picture_is_named_by_its_place(make, cause, embed):
    with pytest.raises(pipeline.UnusableImage, match=rf"images\[1\].*{cause}"):
        resnet(embed, scene(0), make())


def test_a_lone_image_is_refused_and_an_empty_list_gives_no_rows(embed):
    with pytest.raises(InputError, match="list"):
        embed(jpeg(0), "resnet50")
    found = embed([], "tags")
    assert found["tags"] == [] and found["siglip"].shape == (0, 768)


def test_the_networks_stay_loaded_for_any_thread(embed, monkeypatch):
    expected = resnet(embed, *map(jpeg, range(4)))
    monkeypatch.setattr(Engine, "__init__", None)
    with ThreadPoolExecutor(4) as threads:
        found = list(threads.map(lambda seed: resnet(embed, jpeg(seed))[0], range(4)))
    assert np.array_equal(found, expected)


def test_a_callers_torch_is_left_alone_and_new_weights_in_a_folder_are_seen(embed, crawl, tmp_path, request):
    request.addfinalizer(functools.partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(3)
    for seed in (0, 1):
        folder, paths = save_model(tmp_path / "model", seed=seed), [crawl / "0.jpg"]
        chance = torch.get_rng_state()
        found = embed(paths, f"mine={folder}")["mine"]
        assert torch.equal(chance, torch.get_rng_state())
        with ThreadPoolExecutor(1) as later:
            assert torch.get_num_threads() == later.submit(torch.get_num_threads).result() == 3
        torch.set_num_threads(1)
        assert_matches_timm(found, folder, paths)
        torch.set_num_threads(3)


def test_a_forked_process_loads_networks_of_its_own(embed):
    expected = resnet(embed, jpeg(0))
    if (child := os.fork()) == 0:
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(60)
            torch.set_num_threads(1)  # as a DataLoader's worker does
            os._exit(int(not np.array_equal(resnet(embed, jpeg(0)), expected)))
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0


def test_recipes_hold_it_to_their_weights_dtype_and_vocabulary(embed, extract, crawl, tmp_path, monkeypatch):
    store, paths = FeatureStore(extract(crawl, features="vgg16,tags", dtype="uint8").store), [crawl / "0.jpg"]
    newer = write(tmp_path, {"newer": b"another default"}) / "newer"
    monkeypatch.setattr(vocabulary, "SHIPPED", {"default": newer, "earlier": vocabulary.DEFAULT})
    assert embed(paths, recipes=store.recipes)["tags"] == store.tags(paths)
    monkeypatch.setattr(vocabulary, "SHIPPED", {"default": newer})
    with pytest.raises(InputError, match="vocabularies"):
        embed(paths, recipes=store.recipes)
    found = embed(paths, recipes=store.recipes, vocabularies=store.root / "vocabularies")
    assert found["tags"] == store.tags(paths)
    np.testing.assert_allclose(found["vgg16"], store.features("vgg16", paths), rtol=1e-3)
    with pytest.raises(InputError, match="weights_hash"):
        embed(paths, recipes={"vgg16": store.recipes["vgg16"] | {"weights_hash": "of others"}})
