"""Cleans, deduplicates, tokenizes and packs a corpus on a Ray cluster.

Run it on the head node of a running cluster, or name the cluster in RAY_ADDRESS:

    python convert_on_ray.py s3://bucket/corpus openai-community/gpt2 s3://bucket/tokens

Paths must be in object storage, or on a filesystem that all machines mount at the same place.
If the job is killed, the same command continues it.
"""

import argparse

import shardpipe as sp


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("corpus", help="a file, a folder or a glob")
    parser.add_argument("tokenizer", help="a hub name, a folder or a tokenizer.json")
    parser.add_argument("output")
    parser.add_argument("--length", type=int, default=2048, help="tokens in a row")
    args = parser.parse_args()

    tokenizer = sp.Tokenizer.from_pretrained(args.tokenizer)
    pipe = (
        sp.read_corpus(args.corpus)
        .to_text()
        .clean_text()
        .dedup("text")  # over the whole corpus: the driver sees a digest of each text
        .tokenize(tokenizer)
        .pack(args.length, drop_last=True)
    )
    sink = sp.TokenSink(args.output, tokenizer, layout="packed", length=args.length)
    print(pipe.write(sink, engine="ray", progress=True))


if __name__ == "__main__":
    main()
