"""The unfused networks, from timm and transformers: what pool5's features must match, and what its peers run."""

import io
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
from PIL import Image, ImageCms, ImageOps
from safetensors.torch import load_file, save_file

from pipeline.specs import SPECS
from stores import hub


class FileNetwork(torch.nn.Module):
    """The base of networks that can run on image files. A subclass's `spec` gives its side, mean and std."""

    @torch.inference_mode()
    def of_files(self, paths):
        """float32 features of ordinary photos."""
        device = next(self.parameters()).device
        mean, std = torch.tensor(self.spec.mean), torch.tensor(self.spec.std)
        rows = []
        for path in paths:
            x = (torch.from_numpy(picture(path, self.spec.side)) / 255 - mean) / std
            rows.append(self(x.permute(2, 0, 1)[None].to(device)).cpu())
        return torch.cat(rows).numpy()


class Reference(FileNetwork):
    """Normalised pictures (n, 3, side, side) to one feature set's rows. With `random`, the weights are not loaded."""

    def __init__(self, name, weights=None, random=False):
        super().__init__()
        self.spec = spec = SPECS[name]
        if spec.architecture == "siglip":
            from transformers import SiglipVisionConfig, SiglipVisionModel

            self.model = SiglipVisionModel(SiglipVisionConfig())
        else:
            import timm

            self.model = timm.create_model(spec.repo.removeprefix("timm/"), num_classes=0)
            if isinstance(self.model, timm.models.VGG):  # its two large linear layers come after the last map
                self.model.pre_logits = torch.nn.Identity()
        if not random:
            tensors = load_file(spec.weights_file(weights))
            self.model.load_state_dict({key: tensors[self.name_in_file(key)] for key in self.model.state_dict()})
        self.eval()

    def name_in_file(self, key):
        is_siglip = self.spec.architecture == "siglip"
        return "vision_model." + key.removeprefix("vision_model.") if is_siglip else key

    def forward(self, x):
        x = x.flip(3) if self.spec.flip else x
        if self.spec.architecture == "siglip":
            return torch.nn.functional.normalize(self.model(pixel_values=x).pooler_output, dim=-1)
        return self.model(x) if len(self.spec.shape) == 1 else self.model.forward_features(x).permute(0, 2, 3, 1)


class TimmReference(FileNetwork):
    """The same for any model, by a name that `timm.create_model` takes: its pooled vector, or its last map."""

    def __init__(self, name, as_map=False):
        import timm

        super().__init__()
        self.model = timm.create_model(name, pretrained=True, num_classes=0)
        self.as_map = as_map
        config = timm.data.resolve_model_data_config(self.model)
        self.spec = SimpleNamespace(side=config["input_size"][-1], mean=config["mean"], std=config["std"])
        self.eval()

    def forward(self, x):
        if not self.as_map:
            return self.model(x)
        features = self.model.forward_features(x)
        if features.dim() == 3:
            return features[:, self.model.num_prefix_tokens :].unflatten(1, self.model.patch_embed.grid_size)
        return features if getattr(self.model, "output_fmt", None) == "NHWC" else features.permute(0, 2, 3, 1)


class Normalised(torch.nn.Module):
    """A `Reference` that takes uint8 pictures (n, side, side, 3), and computes in `dtype`."""

    def __init__(self, network, layout=torch.contiguous_format, dtype=torch.float32):
        super().__init__()
        self.network = network.to(dtype, memory_format=layout)
        self.layout = layout
        self.dtype = dtype
        self.register_buffer("mean", 255 * torch.tensor(network.spec.mean))
        self.register_buffer("std", 255 * torch.tensor(network.spec.std))

    def forward(self, pictures):
        x = ((pictures.float() - self.mean) / self.std).to(self.dtype)
        return self.network(x.permute(0, 3, 1, 2).contiguous(memory_format=self.layout))


def picture(path, side):
    """The upright sRGB picture over white, resized. It uses none of pool5's own decoding."""
    image = ImageOps.exif_transpose(Image.open(path))
    icc = image.info.get("icc_profile")
    alpha = None
    if image.has_transparency_data or image.mode == "P":
        alpha = image.convert("RGBA").getchannel("A")
        image = image.convert("RGBA").convert("L" if image.mode in ("L", "LA") else "RGB")
    if icc and image.mode in ("RGB", "L", "CMYK"):
        profile = ImageCms.ImageCmsProfile(io.BytesIO(icc))
        if profile.profile.xcolor_space.strip() == {"L": "GRAY"}.get(image.mode, image.mode):
            image = ImageCms.profileToProfile(image, profile, ImageCms.createProfile("sRGB"), outputMode="RGB")
    page = Image.new("RGB", image.size, "white")
    page.paste(image.convert("RGB"), mask=alpha)
    return np.array(page.resize((side, side), Image.Resampling.BILINEAR))


def cosines(a, b):
    a, b = (x.reshape(len(x), -1).astype(np.float64) for x in (a, b))
    return (a * b).sum(1) / np.linalg.norm(a, axis=1) / np.linalg.norm(b, axis=1)


def write_random_weights(folder, names):
    """A --weights folder of full-size networks with random weights, for machines that cannot reach the hub."""
    torch.manual_seed(0)
    for name in names:
        path = Path(folder, SPECS[name].repo, hub.WEIGHTS)
        if path.exists():
            continue
        reference = Reference(name, random=True)
        for module in reference.modules():  # keep activations lively, and far inside float16's range
            if isinstance(module, torch.nn.Conv2d) and name != "siglip":
                torch.nn.init.kaiming_normal_(module.weight)
            elif isinstance(module, torch.nn.BatchNorm2d):
                module.weight.data.uniform_(0.6, 1.0)
                module.bias.data.normal_(0, 0.1)
                module.running_mean.normal_(0, 0.1)
                module.running_var.uniform_(0.8, 1.2)
        path.parent.mkdir(parents=True)
        save_file({reference.name_in_file(key): value for key, value in reference.model.state_dict().items()}, path)
    return Path(folder)
