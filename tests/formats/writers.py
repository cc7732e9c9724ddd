"""Small writers for each format, which take documents as a list of NumPy arrays."""

import bz2
import csv
import gzip
import json
import struct

import numpy as np

MEGATRON_CODES = {"uint8": 1, "int8": 2, "int16": 3, "int32": 4, "int64": 5, "uint16": 8}
MEGATRON_CODES |= {"uint32": 9, "uint64": 10}
LITDATA_ARRAYS = ["int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"]


def documents(count=12, dtype="uint16", seed=0, lengths=None):
    generator = np.random.default_rng(seed)
    lengths = generator.integers(1, 60, count) if lengths is None else lengths
    high = min(50_000, np.iinfo(dtype).max)
    return [generator.integers(1, high, length).astype(dtype) for length in lengths]


def joined(docs):
    return np.concatenate(docs)


def edges(docs):
    return np.cumsum([0, *map(len, docs)], dtype="<i8")


def raw(path, docs):
    path.parent.mkdir(parents=True, exist_ok=True)
    joined(docs).tofile(path)
    return path


def npy(path, docs):
    np.save(path, joined(docs))
    return path


def llmc(path, docs):
    tokens, header = joined(docs), np.zeros(256, "<i4")
    header[:3] = *((20240520, 1) if tokens.itemsize == 2 else (20240801, 7)), len(tokens)
    path.write_bytes(header.tobytes() + tokens.tobytes())
    return path


def litpkds(path, docs, code=None):
    tokens = joined(docs)
    header = struct.pack(
        "<7sQBQ", b"LITPKDS", 1, code or MEGATRON_CODES[tokens.dtype.name], len(tokens)
    )
    path.write_bytes(header + tokens.tobytes())
    return path


def megatron(prefix, sequences, index=None, *, code=None, version=1, modes=b"", fairseq=False):
    dtype, starts = sequences[0].dtype, edges(sequences)
    index = np.arange(len(starts)) if index is None else index
    header = struct.pack("<QBQ", version, code or MEGATRON_CODES[dtype.name], len(sequences))
    arrays = np.diff(starts).astype("<i4").tobytes() + (starts[:-1] * dtype.itemsize).tobytes()
    if not fairseq:
        arrays = struct.pack("<Q", len(index)) + arrays + np.array(index, "<i8").tobytes()
    path = raw(prefix.with_name(f"{prefix.name}.bin"), sequences)
    path.with_suffix(".idx").write_bytes(b"MMIDIDX\0\0" + header + arrays + modes)
    return path


def dolma(path, docs):
    with gzip.open(path.with_suffix(".csv.gz"), "wt", newline="") as file:
        starts = edges(docs).tolist()
        for line, start in enumerate(starts[:-1]):
            csv.writer(file).writerow([start, starts[line + 1], f'id,"{line}"\n7,8', "a.gz", line])
    return raw(path, docs)


def datatrove(path, docs, *, index=True, metadata="gpt2|{width}", mask=None):
    raw(path, docs)
    if index:
        edges(docs)[1:].tofile(f"{path}.index")
    if metadata:
        first_line = metadata.format(width=docs[0].itemsize)
        path.with_suffix(".ds.metadata").write_text(f"{first_line}\n{edges(docs)[-1]}\n1 kT")
    if mask is not None:
        mask.astype(np.uint8).tofile(f"{path}.loss")
    return path


def container(samples, settings=b""):
    offsets = edges(samples) + 4 * (len(samples) + 2) + len(settings)
    return np.r_[len(samples), offsets].astype("<u4").tobytes() + settings + b"".join(samples)


def compress(data, codec):
    name = codec.partition(":")[0]
    if name in ("gz", "bz2"):
        return {"gz": gzip, "bz2": bz2}[name].compress(data)
    if name == "zstd":
        import zstandard

        return zstandard.ZstdCompressor(write_checksum=True).compress(data)
    import cramjam

    return bytes(
        cramjam.brotli.compress(data, 1) if name == "br" else cramjam.snappy.compress_raw(data)
    )


def litdata(folder, chunks, *, loader="TokensLoader", compression=None, **config):
    """`chunks` yields lists of documents. A `loader` of None writes as version 0.2.17 did."""
    folder.mkdir(parents=True, exist_ok=True)
    entries, is_bare = [], loader != "PyTreeLoader"
    for number, docs in enumerate(chunks):
        prefixes = [b"" if is_bare else struct.pack("<I", doc.nbytes) for doc in docs]
        data = container(
            [prefix + doc.tobytes() for prefix, doc in zip(prefixes, docs, strict=True)]
        )
        name = f"chunk-0-{number}{f'.{compression}' if compression else ''}.bin"
        (folder / name).write_bytes(compress(data, compression) if compression else data)
        dim = sum(map(len, docs)) if is_bare and len(docs[0]) else None
        size = len(data) if loader else sum(doc.nbytes for doc in docs)
        entries.append({"filename": name, "chunk_size": len(docs), "dim": dim, "chunk_bytes": size})
    form = f"no_header_numpy:{LITDATA_ARRAYS.index(docs[0].dtype.name)}"
    config = {"data_format": [form], "compression": compression, "chunk_size": 999} | config
    config |= {"item_loader": loader} if loader else {}
    (folder / "index.json").write_text(json.dumps({"chunks": entries, "config": config}))
    return folder


def _mds_value(encoding, value):
    if isinstance(value, bytes):
        return value
    if encoding == "bytes" or encoding.count(":") == 2:
        return value.tobytes()
    k = (max(value.shape) > 255) + (max(value.shape) > 65535)
    prefix = bytes([4 * value.ndim + k]) + np.array(value.shape, f"<u{1 << k}").tobytes()
    if encoding == "ndarray":
        prefix = bytes([8 * value.itemsize + "uif".index(value.dtype.kind)]) + prefix
    return prefix + value.tobytes()


def mds(folder, shards, encodings, *, compression=None, keep_raw=False):
    """`shards` yields dicts of columns, each a list with an array or some bytes for each sample."""
    folder.mkdir(parents=True, exist_ok=True)
    names, entries = sorted(encodings), []
    for number, shard in enumerate(shards):
        values = [[_mds_value(encodings[name], v) for v in shard[name]] for name in names]
        fixed = [encodings[n] == "int" or encodings[n].count(":") == 2 for n in names]
        samples = [
            b"".join(struct.pack("<I", len(v)) for v, f in zip(row, fixed, strict=True) if not f)
            + b"".join(row)
            for row in zip(*values, strict=True)
        ]
        entry = {
            "column_names": names,
            "column_encodings": [encodings[name] for name in names],
            "column_sizes": [len(v[0]) if f else None for v, f in zip(values, fixed, strict=True)],
            "compression": compression,
            "format": "mds",
        }
        data, name = container(samples, json.dumps(entry).encode()), f"shard.{number:05}.mds"
        entry |= {"samples": len(samples), "zip_data": None}
        entry["raw_data"] = {"basename": name, "bytes": len(data)}
        if keep_raw or not compression:
            (folder / name).write_bytes(data)
        if compression:
            name, data = f"{name}.{compression.partition(':')[0]}", compress(data, compression)
            (folder / name).write_bytes(data)
            entry["zip_data"] = {"basename": name, "bytes": len(data)}
        entries.append(entry)
    (folder / "index.json").write_text(json.dumps({"version": 2, "shards": entries}))
    return folder


def table(path, columns, *, kind=None, rows_per_batch=5, compression=None):
    """Write Parquet, an Arrow stream or an Arrow file."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    path.parent.mkdir(parents=True, exist_ok=True)
    data = pa.table(columns)
    if path.suffix == ".parquet" or kind == "parquet":
        pq.write_table(data, path, row_group_size=rows_per_batch, write_page_checksum=True)
        return path
    new = pa.ipc.new_file if kind == "file" else pa.ipc.new_stream
    with new(path, data.schema, options=pa.ipc.IpcWriteOptions(compression=compression)) as writer:
        writer.write_table(data, rows_per_batch)
    return path


def edit_json(path, change):
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content))


def overwrite(path, offset, data):
    content = bytearray(path.read_bytes())
    content[offset : offset + len(data)] = data
    path.write_bytes(content)


def cut(path, num_bytes):
    path.write_bytes(path.read_bytes()[:-num_bytes])
