"""Plans are data, so they are checked without running them, by a model of what each kind of phase reads and writes."""

import zlib
from collections import defaultdict
from dataclasses import replace
from functools import partial, reduce
from itertools import product
from operator import or_

import numpy as np
import pytest

from nybble.layers import Cache, Linear, find
from nybble.loading.matrices import Storage, split
from nybble.megakernel.plan import Drafter, Epilogue, Kind, Plan, Pools, Prologue, Rows
from nybble.megakernel.records import LAUNCH, PHASE, kernel
from nybble.models import describe
from nybble.weights.packing import layouts
from support.families import FAMILIES
from support.models import MOE, TINY
from support.shapes import QWEN3_5_0_8B, QWEN3_5_35B_A3B

SHARED_MEMORY = 227 * 1024


def plan_of(architecture, blocks, storage=Storage.dense, shared_memory=SHARED_MEMORY):
    matrices = {
        linear: split(linear, storage) for linear in find(Linear, architecture) + find(Linear, architecture.mtp)
    }
    return Plan(
        architecture,
        blocks,
        shared_memory,
        matrices,
        Pools(dict.fromkeys(find(Cache, architecture) + find(Cache, architecture.mtp), 0), [(0, 1)] * 3),
    )


def mixed(tensor):
    """Layouts that often differ within a group."""
    return Storage(3 + zlib.crc32(tensor.name.encode()) % 3, -(-tensor.shape[-1] // 128))


def stored_as(layout, columns, tensor):
    return Storage(layout, -(-tensor.shape[-1] // columns))


def items(phase, vocabulary):
    """How many things the phase's work ranges must divide."""
    kind, attention, delta = phase["kind"], phase["attention"], phase["delta"]
    if kind == Kind.SAMPLE:
        return -(-vocabulary // 8)
    if kind == Kind.EMBED:
        return -(-phase["embed"]["columns"] // 8)
    if kind == Kind.JOIN:
        return phase["tokens"]
    if kind == Kind.GEMV:
        return -(-phase["gemv"]["rows"] // 8)
    if kind == Kind.DELTA:
        return delta["value_heads"] * delta["value_dim"] // 4
    heads = attention["key_offset"] // attention["query_stride"]
    if kind == Kind.MERGE:
        return heads * attention["head_dim"] // 4
    return heads // attention["group"] * attention["splits"] * attention["passes"]


def accesses(phase, first, count, kv_tile):
    """Yields (buffer, start, stop) for the first token's words that a block uses. It writes "output" and "stream"."""
    kind, end = phase["kind"], first + count
    if kind == Kind.EMBED:
        for half in range(1 + phase["embed"]["feeds_mtp"]):
            yield "output", half * phase["embed"]["columns"] + 8 * first, half * phase["embed"]["columns"] + 8 * end
    elif kind == Kind.JOIN and first == 0:
        yield from ((name, 0, 2 * phase["join"]["columns"]) for name in ("input", "output"))
    elif kind == Kind.GEMV:
        p = phase["gemv"]
        stride, width = p["selected"]["chunks"] * kernel.CHUNK_COLUMNS, p["selected"]["width"]
        if p["prologue"] == Prologue.SELECTED:
            yield from (("input", at, at + width) for at in range(0, p["columns"], stride))
        else:
            yield "input", 0, -(-p["columns"] // 4) * 4
        if p["prologue"] in (Prologue.GATED, Prologue.SANDWICH):
            yield "side", 0, p["columns"]
        if p["prologue"] == Prologue.SANDWICH and p["published"]["stream"]["tag"] and first == 0:
            yield "stream", 0, -(-p["columns"] // 4) * 4
        if p["epilogue"] == Epilogue.SELECTED_SWIGLU:
            for tile in range(first, end, p["tiling"]["batch_tiles"]):
                choice, within = divmod(tile, p["selected"]["tiles"])
                assert within + p["tiling"]["batch_tiles"] <= p["selected"]["tiles"], "a batch spans two experts"
                yield (
                    "output",
                    choice * stride + 4 * within,
                    choice * stride + 4 * (within + p["tiling"]["batch_tiles"]),
                )
        elif p["epilogue"] not in (Epilogue.LOGITS, Epilogue.SHARED_EXPERT):
            width = 4 if p["epilogue"] == Epilogue.SWIGLU else 8
            yield "output", width * first, width * end
    elif kind == Kind.ROUTER:
        yield "input", 0, max(-(-phase["router"]["experts"] // 4) * 4, phase["router"]["gate_offset"] + 1)
    elif kind == Kind.DELTA:
        p = phase["delta"]
        keys = p["key_heads"] * p["key_dim"]
        yield "input", 2 * keys + 4 * first, 2 * keys + 4 * end
        for head in range(4 * first // p["value_dim"], (4 * end - 1) // p["value_dim"] + 1):
            key = head // (p["value_heads"] // p["key_heads"]) * p["key_dim"]
            yield from (("input", at, at + p["key_dim"]) for at in (key, keys + key))
            yield from (("input", at + head, at + head + 1) for at in (p["a_offset"], p["b_offset"]))
        yield "output", 4 * first, 4 * end
    elif kind in (Kind.ATTENTION, Kind.MERGE):
        yield from attention_accesses(kind, phase["attention"], range(first, end), kv_tile)


def attention_accesses(kind, p, work, tile):
    dim, group, splits = p["head_dim"], p["group"], p["splits"]
    record = dim + kernel.PARTIAL_EXTRA
    for item in work:
        if kind == Kind.ATTENTION:
            item, later = divmod(item, p["passes"])
            own, split = divmod(item, splits)
            if later:
                continue
            for head in range(group if split <= tile else 0):
                query, at = (own * group + head) * p["query_stride"], (item * group + head) * record
                yield from [("input", query, query + dim), ("output", at, at + dim + 2)]
            for offset in (p["key_offset"], p["value_offset"]) if split == tile % splits else ():
                at = offset + own // p["groups_per_kv_head"] * dim
                yield "input", at, at + dim
        else:
            head, column = divmod(4 * item, dim)
            for split in range(min(splits, tile + 1)):
                at = ((head // group * splits + split) * group + head % group) * record
                yield from [("input", at + column, at + column + 4), ("input", at + dim, at + dim + 2)]
            if p["query_stride"] > dim:
                gate = head * p["query_stride"] + dim + column
                yield "side", gate, gate + 4
            yield "output", 4 * item, 4 * item + 4


def as_dict(values, dtype):
    fields = zip(dtype.names, values, strict=True)
    return {name: as_dict(value, dtype[name]) if type(value) is tuple else value for name, value in fields}


def check(plan, vocabulary, position, records=None):
    phases = [as_dict(each, PHASE) for each in (plan.phases(lambda _: 0) if records is None else records).tolist()]
    ranges = plan.ranges()
    for_all = [i for i, phase in enumerate(phases) if phase["kind"] in (Kind.SAMPLE, Kind.DRAFT, Kind.EMBED)]
    for row in ranges:
        visited = [0]
        while following := int(row["next"][visited[-1]]):
            visited.append(following)
        assert visited == sorted({*for_all, *np.flatnonzero(row["count"]).tolist()}), "a block skips its work"
    tags, writers = [0] * plan.exchange_words, [0] * plan.exchange_words  # most spans are too short for NumPy
    # Sets of tasks, as bits. A step begins with a barrier, so only one step's hazards matter.
    precedes, readers, before_barrier = {}, defaultdict(int), 0
    for index, phase in enumerate(phases):
        first, count = ranges[:, index]["first"], ranges[:, index]["count"]
        epilogue = phase["gemv"]["epilogue"] if phase["kind"] == Kind.GEMV else None
        is_of_a_draft = Kind.DRAFT in [each["kind"] for each in phases[index : index + 2]]
        if phase["kind"] == Kind.DRAFT:
            before_barrier = (1 << index * plan.blocks) - 1
        if phase["kind"] != Kind.ROUTER and not is_of_a_draft:
            assert (first == np.cumsum(count) - count).all(), "ranges overlap"
            assert count.sum() == items(phase, vocabulary), "ranges miss some work"
        if epilogue in (Epilogue.SELECTED_SWIGLU, Epilogue.SELECTED_SUM):
            router = max(i for i in range(index) if phases[i]["kind"] == Kind.ROUTER)
            assert ranges[count > 0, router]["count"].all(), "a block waits for selection that it never makes"
            for block in np.flatnonzero(count).tolist():  # it has done the routing, and any shared expert
                own = [precedes.get(each * plan.blocks + block, 0) for each in range(router, index)]
                precedes[index * plan.blocks + block] = reduce(or_, own, 1 << index * plan.blocks + block)
        if epilogue == Epilogue.SELECTED_SUM:  # or its epilogue warps could be two selections ahead
            has_work = ranges[:, router + 1 : index + 1]["count"].any(axis=1)
            assert has_work[ranges[:, router]["count"] > 0].all(), "a block selects experts for nothing"
        assert 1 <= phase["queue"] <= plan.slots // kernel.PRODUCERS
        if epilogue in (Epilogue.RESIDUAL, Epilogue.SHARED_EXPERT, Epilogue.SELECTED_SUM, Epilogue.LOGITS):
            owner = index + 1 if is_of_a_draft else 0 if epilogue == Epilogue.LOGITS else 1
            assert (ranges[["first", "count"]][:, index] == ranges[["first", "count"]][:, owner]).all(), (
                "private rows changed hands"
            )
        tasks = {name: defaultdict(list) for name in ("input", "side", "stream", "output")}  # of each span
        phase["stream"] = phase["gemv"]["published"]["stream"]
        for block, work in enumerate(zip(first.tolist(), count.tolist(), strict=True)):
            for name, start, stop in accesses(phase, *work, position >> plan.pages[0]["tile_shift"]) if work[1] else ():
                precedes.setdefault(task := index * plan.blocks + block, 1 << task | before_barrier)
                tasks[name][start, stop].append(task)
        for name, spans in (item for item in tasks.items() if item[1]):
            offset, tag, stride = phase[name]["offset"], phase[name]["tag"], phase[name]["lines"] * kernel.LINE_WORDS
            end = max((stop for _, stop in spans), default=0)
            assert offset + end + (kernel.COPIES - 1) * stride <= plan.exchange_words
            assert not stride or end <= stride, "copies overlap"
            for (start, stop), users in spans.items():
                words, size = slice(offset + start, offset + stop), stop - start
                earlier = set(writers[words])
                if name in ("stream", "output"):
                    task, *rivals = users
                    assert not rivals, "words are written twice"
                    assert tag not in tags[words], "a write does not change the tag"
                    for writer in earlier - {0}:
                        assert (readers[writer] | 1 << writer) & ~precedes[task] == 0, "a buffer is reused too soon"
                    tags[words], writers[words] = [tag] * size, [task] * size
                    continue
                assert tags[words].count(tag) == size, "a wait has no writer"
                sources, bits = reduce(or_, map(precedes.get, earlier)), sum(1 << task for task in set(users))
                for task in users:
                    precedes[task] |= sources
                for writer in earlier:
                    readers[writer] |= bits


@pytest.mark.parametrize("name", TINY | MOE)
def test_every_grid(name):
    architecture = describe((TINY | MOE)[name])
    for blocks, storage in product(range(1, 149), [Storage.dense, mixed]):
        check(plan_of(architecture, blocks, storage), architecture.vocab_size, position=[0, 64, 200][blocks % 3])


@pytest.mark.parametrize("name", ["gemma3", "qwen2", "phi3", "qwen3_next"])
def test_the_grids_of_other_families(name):
    architecture = describe(FAMILIES[name])
    for blocks, storage in product([*range(1, 20), 132], [Storage.dense, mixed]):
        check(plan_of(architecture, blocks, storage), architecture.vocab_size, position=[0, 64, 200][blocks % 3])


@pytest.mark.parametrize(("blocks", "position"), [(1, 0), (7, 111), (108, 16), (131, 15), (132, 520), (188, 32768)])
def test_the_headline_model(blocks, position):
    architecture = describe(QWEN3_5_0_8B)
    plan = plan_of(architecture, blocks)
    check(plan, architecture.vocab_size, position)
    assert kernel.CONTROL_BYTES + plan.input_bytes + plan.slots * kernel.SLOT_BYTES <= SHARED_MEMORY


@pytest.mark.parametrize("blocks", [7, 132])
def test_a_large_mixture_of_experts(blocks):
    architecture = describe(QWEN3_5_35B_A3B)
    check(plan_of(replace(architecture, layers=architecture.layers[:5]), blocks), architecture.vocab_size, 520)


@pytest.mark.parametrize("rows", [Rows(3), Rows(8), Rows(8, Drafter.NGRAM), Rows(4, Drafter.MTP)], ids=str)
def test_several_tokens(rows):
    for config, grids in (TINY["qwen3_5-ratio2"], [*range(1, 12), 132]), (QWEN3_5_0_8B, [132]):
        architecture = describe(config, ["mtp.fc.weight"])
        for blocks in grids:
            vectors = (base := plan_of(architecture, blocks)).vectors()
            plan = base.for_rows(rows)
            check(plan, architecture.vocab_size, position=[520, 64, 0][blocks % 3])
            assert plan.vectors() == vectors, "a derived plan has no tensors to make new ones from"
            assert kernel.CONTROL_BYTES + plan.input_bytes + plan.slots * kernel.SLOT_BYTES <= SHARED_MEMORY


@pytest.mark.parametrize(
    ("shared_memory", "tokens", "widest"),
    [(SHARED_MEMORY, 4, 16384), (SHARED_MEMORY, 8, 8192), (99 << 10, 4, 6144), (99 << 10, 8, 3072)],
)
def test_the_documented_widths_for_several_tokens(shared_memory, tokens, widest):
    def plan(width):
        config = {**TINY["llama"], "intermediate_size": width}
        return plan_of(describe(config), 132, shared_memory=shared_memory).for_rows(Rows(tokens))

    assert plan(widest).slots >= 4
    with pytest.raises(ValueError, match="shared memory"):
        plan(widest + 1)


@pytest.mark.parametrize(("up", "down", "expected"), [(0, 0, 0), (3, 0, 3), (3, 3, 3), (3, 4, 0)])
def test_the_only_low_bit_layout(up, down, expected):
    def storage(tensor):
        layout = down if "down_proj" in tensor.name else up if ".mlp." in tensor.name else 0
        return stored_as(layout, layouts()[layout].columns, tensor)

    assert plan_of(describe(TINY["llama"]), 3, storage).only_layout == expected


def test_an_mtp_head_alone_may_need_the_options():
    yarn = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 64}
    config = TINY["qwen3_5-ratio2"] | {"rope_parameters": yarn}
    config["layer_types"] = ["linear_attention"] * config["num_hidden_layers"]
    assert [plan_of(describe(config, names), 3).options["any"] for names in ([], ["mtp.fc.weight"])] == [False, True]


def test_the_checker_finds_planted_faults():
    architecture = describe(TINY["llama"])
    plan = plan_of(architecture, 7)
    records = plan.phases(lambda _: 0)
    records[2]["input"]["tag"] += 1
    with pytest.raises(AssertionError, match="no writer"):
        check(plan, architecture.vocab_size, 0, records)
    records = plan.phases(lambda _: 0)
    records[7]["output"] = records[7]["input"]  # the down projection, in place
    records[7]["output"]["tag"] += 50
    with pytest.raises(AssertionError, match="too soon"):
        check(plan, architecture.vocab_size, 0, records)


def test_the_multiplier_divides_exactly():
    chunks = np.arange(kernel.BATCH_CHUNKS + 1)
    for per_tile in range(1, kernel.BATCH_CHUNKS + 1):
        config = {**TINY["llama"], "num_hidden_layers": 1, "intermediate_size": per_tile * kernel.CHUNK_COLUMNS}
        down = plan_of(describe(config), 1).phases(lambda _: 0)[7]["gemv"]["tiling"]
        np.testing.assert_array_equal(chunks * int(down["tiles_per_chunk"]) >> 15, chunks // per_tile)


def test_every_layout_finds_the_slots_of_its_chunks():
    chunks, seen = np.arange(kernel.BATCH_CHUNKS + 1), set()
    for number, layout in enumerate(layouts()):
        if layout.name == "fp32":  # loading rounds such matrices to 16 bits
            continue
        storage = partial(stored_as, number, layout.columns)
        tiling = plan_of(describe(TINY["llama"]), 1, storage).phases(lambda _: 0)[7]["gemv"]["tiling"]
        np.testing.assert_array_equal(chunks * int(tiling["slots_per_chunk"]) >> 15, chunks // tiling["slot_chunks"])
        seen.add(int(tiling["slot_chunks"]))
    assert seen == set(range(1, kernel.MAX_SLOT_CHUNKS + 1))


@pytest.mark.parametrize(
    "dtype",
    [
        LAUNCH,
        LAUNCH["pages"].base,
        LAUNCH["sequences"].base,
        LAUNCH["options"],
        *(PHASE[name] for name in PHASE.names if PHASE[name].names),
    ],
)
def test_records_list_every_field(dtype):
    """A field that the binding forgot would leave a hole that alignment does not explain."""
    end = 0
    for kind, offset in sorted(dtype.fields.values(), key=lambda field: field[1]):
        assert offset - end < (8 if kind.names else kind.itemsize)
        end = max(end, offset + kind.itemsize)
    assert dtype.itemsize - end < 8 - 4 * (dtype.itemsize % 8 > 0)


@pytest.mark.parametrize(
    ("shared_memory", "widest"), [(SHARED_MEMORY, 65536), (99 << 10, 34304), (96 << 10, 32768), (64 << 10, 16384)]
)
def test_the_documented_widths(shared_memory, widest):
    def plan(width):
        config = {**TINY["llama"], "intermediate_size": width}
        return plan_of(describe(config), 132, shared_memory=shared_memory)

    assert plan(widest).slots >= 2
    with pytest.raises(ValueError, match="too wide"):
        plan(widest + 1)
