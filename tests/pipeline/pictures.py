"""Generated images, and the tiny networks that stand in for the pretrained ones."""

import io
from pathlib import Path

import numpy as np
from PIL import Image

from pipeline.specs import SPECS
from stores import hub


def scene(seed, width=160, height=120):
    """A smooth, colourful picture with no symmetry, different for each seed."""
    coarse = np.random.default_rng(seed).integers(0, 256, (5, 6, 3), dtype=np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC)


def encode(image, kind="JPEG", **options):
    image = Image.fromarray(np.ascontiguousarray(image)) if isinstance(image, np.ndarray) else image
    image.save(buffer := io.BytesIO(), kind, **({"quality": 95} if kind == "JPEG" else {}) | options)
    return buffer.getvalue()


def jpeg(seed, **options):
    return encode(scene(seed), **options)


def write(folder, files):
    for name, data in files.items():
        path = Path(folder, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data)
    return Path(folder)


def write_tiny_weights(folder, seed=0):
    """The real structures and output shapes, a few channels wide."""
    from safetensors.numpy import save_file

    chance = np.random.default_rng(seed)

    def normal(*shape, gain=2):
        return (chance.standard_normal(shape) * (gain / np.prod(shape[1:])) ** 0.5).astype(np.float32)

    def layer(name, *shape):
        return {f"{name}.weight": normal(*shape), f"{name}.bias": normal(shape[0], gain=0.01)}

    def norm(name, width):
        return {f"{name}.weight": np.ones(width, np.float32), f"{name}.bias": normal(width, gain=0.01)}

    def conv_norm(conv, name, *shape):
        statistics = {"running_mean": normal(shape[0], gain=0.01), "running_var": np.ones(shape[0], np.float32)}
        return {f"{conv}.weight": normal(*shape), **norm(name, shape[0])} | {
            f"{name}.{k}": v for k, v in statistics.items()
        }

    vgg = {}
    for number in (0, 2, 5, 7, 10, 12, 14, 17, 19, 21, 24, 26, 28):
        vgg |= layer(f"features.{number}", 512 if number == 28 else 8, 8 if number else 3, 3, 3)

    resnet = conv_norm("conv1", "bn1", 8, 3, 7, 7)
    for stage in range(1, 5):
        block, out = f"layer{stage}.0", 2048 if stage == 4 else 8
        for number, shape in enumerate([(8, 8, 1, 1), (8, 8, 3, 3), (out, 8, 1, 1)], 1):
            resnet |= conv_norm(f"{block}.conv{number}", f"{block}.bn{number}", *shape)
        resnet |= conv_norm(f"{block}.downsample.0", f"{block}.downsample.1", out, 8, 1, 1)

    siglip = layer("embeddings.patch_embedding", 768, 3, 56, 56) | norm("post_layernorm", 768)
    siglip |= {"embeddings.position_embedding.weight": normal(16, 768), "head.probe": normal(1, 1, 768)}
    siglip |= {
        "head.attention.in_proj_weight": normal(2304, 768),
        "head.attention.in_proj_bias": normal(2304, gain=0.01),
    }
    block = "encoder.layers.0"
    for name in ("head.attention.out_proj", *(f"{block}.self_attn.{part}_proj" for part in ("q", "k", "v", "out"))):
        siglip |= layer(name, 768, 768)
    for name in ("head.layernorm", f"{block}.layer_norm1", f"{block}.layer_norm2"):
        siglip |= norm(name, 768)
    for name in ("head", block):
        siglip |= layer(f"{name}.mlp.fc1", 16, 768) | layer(f"{name}.mlp.fc2", 768, 16)

    for name, tensors in {
        "vgg16": vgg,
        "resnet50": resnet,
        "siglip": {f"vision_model.{k}": v for k, v in siglip.items()},
    }.items():
        path = Path(folder, SPECS[name].repo, hub.WEIGHTS)
        path.parent.mkdir(parents=True)
        save_file(tensors, path)
    return Path(folder)


def assert_same(found, expected):
    """Equal up to rounding: cuDNN may choose other kernels in another run."""
    np.testing.assert_allclose(found, expected, atol=0.01 * np.abs(expected).max())
