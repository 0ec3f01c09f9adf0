"""pool5's own BERT beside transformers', in CPU time: the import, and embedding a table's texts.

python -m benchmarks.stand_ins_bert POSTS
"""

import argparse
import time

import torch

from stores import hub
from stores.tables import read_table

TEXTS = 3000
MAX_TOKENS = 64
BATCH_SIZE = 32


def ours(folder, texts):
    started = time.process_time()
    from models.text.encoder import SentenceEncoder

    encoder = SentenceEncoder.open(folder, torch.device("cpu"))
    encoder.encode(["warm up"])
    loaded = time.process_time()
    encoder.encode(texts, MAX_TOKENS)
    return loaded - started, time.process_time() - loaded, encoder.embedder.dtype


def theirs(folder, texts, dtype):
    """At the same precision, with texts of like length batched together."""
    started = time.process_time()
    from transformers import AutoModel, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(folder)
    model = AutoModel.from_pretrained(folder).to(dtype).eval()
    loaded = time.process_time()
    ids = sorted(tokenizer(texts, truncation=True, max_length=MAX_TOKENS)["input_ids"], key=len)
    with torch.inference_mode():
        for start in range(0, len(ids), BATCH_SIZE):
            batch = tokenizer.pad({"input_ids": ids[start : start + BATCH_SIZE]}, return_tensors="pt")
            (model(**batch).last_hidden_state * batch["attention_mask"][..., None]).sum(1)
    return loaded - started, time.process_time() - loaded


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("posts")
    texts = list(dict.fromkeys(read_table("posts", parser.parse_args().posts)["text"]))[:TEXTS]
    folder = hub.fetch(hub.TEXT_ENCODERS[0], None)
    torch.set_num_threads(1)
    *our_times, dtype = ours(folder, texts)
    for name, (load, embed) in {"pool5": our_times, "transformers": theirs(folder, texts, dtype)}.items():
        print(f"{name}: {load:.2f} s to import and load, {len(texts) / embed:,.0f} texts/s in {dtype}")


if __name__ == "__main__":
    main()
