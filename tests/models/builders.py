"""Stand-ins for pretrained models."""

import json
import string
from pathlib import Path

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors


def tiny_encoder(folder, width=32, layers=2):
    """Write a small random BERT that spells words letter by letter. Returns the value for an `encoder` setting."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    letters = string.ascii_lowercase + string.digits
    pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", *letters, *(f"##{letter}" for letter in letters)]
    tokenizer = Tokenizer(models.WordPiece({piece: i for i, piece in enumerate(pieces)}, unk_token="[UNK]"))
    tokenizer.normalizer = normalizers.BertNormalizer()
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {
        "model_type": "bert",
        "hidden_act": "gelu",
        "hidden_size": width,
        "intermediate_size": 2 * width,
        "num_hidden_layers": layers,
        "num_attention_heads": 2,
        "layer_norm_eps": 1e-12,
        "max_position_embeddings": 512,
        "vocab_size": len(pieces),
    }
    (folder / "config.json").write_text(json.dumps(config))

    generator = torch.Generator().manual_seed(0)
    tables = {"word": (len(pieces), 1.0), "position": (512, 0.1), "token_type": (2, 0.1)}
    tensors = {
        f"embeddings.{name}_embeddings.weight": scale * torch.randn(rows, width, generator=generator)
        for name, (rows, scale) in tables.items()
    }
    linears = {f"attention.self.{name}": (width, width) for name in ("query", "key", "value")}
    linears |= {"attention.output.dense": (width, width)}
    linears |= {"intermediate.dense": (2 * width, width), "output.dense": (width, 2 * width)}
    norms = ["embeddings"]
    for layer in (f"encoder.layer.{number}" for number in range(layers)):
        norms += [f"{layer}.attention.output", f"{layer}.output"]
        for name, shape in linears.items():
            tensors[f"{layer}.{name}.weight"] = 0.1 * torch.randn(shape, generator=generator)
            tensors[f"{layer}.{name}.bias"] = 0.1 * torch.randn(shape[0], generator=generator)
    for name in norms:
        tensors |= {f"{name}.LayerNorm.weight": torch.ones(width), f"{name}.LayerNorm.bias": torch.zeros(width)}
    save_file(tensors, folder / "model.safetensors")
    return str(folder)
