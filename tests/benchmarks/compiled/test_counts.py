"""Bytes, launches and waits of small programs, in the forms that the TPU and GPU compilers print."""

import pytest

from benchmarks.compiled import bounds
from benchmarks.compiled.counts import Counts
from benchmarks.compiled.hlo import Module
from benchmarks.compiled.measure import Case, Figures
from benchmarks.compiled.route import Site
from benchmarks.compiled.thunks import read_thunks

PARAMETERS = """
  %x = bf16[16,1024]{1,0} parameter(0)
  %i = s32[] parameter(1)
  %row = bf16[1,1024]{1,0} parameter(2)
"""
ALL, INDEX, ROW = 16 * 1024 * 2, 4, 1024 * 2


def counts(body, others=""):
    return Counts.of(Module.of(f"{others}\nENTRY %main () -> () {{{PARAMETERS}  {body}\n}}"), {})


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("ROOT %y = f32[16,1024]{1,0} convert(%x)", 3 * ALL),
        ("ROOT %y = bf16[16,1024]{0,1} copy(%x)", 2 * ALL),
        ("ROOT %y = bf16[16,8,128]{2,1,0} bitcast(%x)", 0),
        ("ROOT %y = (bf16[16,1024]{1,0}, s32[]) tuple(%x, %i)", 0),
        ("ROOT %y = bf16[1,1024]{1,0} dynamic-slice(%x, %i, %i)", 2 * ROW + 2 * INDEX),
        ("ROOT %y = bf16[1,1024]{1,0} gather(%x, %i), slice_sizes={1,1024}", 2 * ROW + INDEX),
        ("ROOT %y = bf16[16,1024]{1,0} dynamic-update-slice(%x, %row, %i, %i)", 2 * ROW + 2 * INDEX),
        ("ROOT %y = bf16[16,1024]{1,0} scatter(%x, %i, %row)", 3 * ROW + INDEX),
        ("ROOT %y = bf16[1,1024]{1,0:T(8,128)(2,1)} copy(%row)", ROW + 8 * ROW),
    ],
)
def test_bytes_of_one_instruction(body, expected):
    assert counts(body).hbm_bytes == expected


@pytest.mark.parametrize(
    ("result", "body", "expected"),
    [
        pytest.param(
            "f32[1,1024]",
            """%wide = f32[16,1024] convert(%x)
            %square = f32[16,1024] multiply(%wide, %wide)
            %sum = f32[16,1024] add(%square, %wide)
            ROOT %y = f32[1,1024] gather(%sum, %i)""",
            ROW + INDEX + 2 * ROW,
            id="gathered after arithmetic",
        ),
        pytest.param(
            "bf16[1,1024]",
            """%a = bf16[1,1024] slice(%x), slice={[0:1], [0:1024]}
            %b = bf16[1,1024] slice(%x), slice={[1:2], [0:1024]}
            ROOT %y = bf16[1,1024] add(%a, %b)""",
            3 * ROW,
            id="two slices",
        ),
        pytest.param(
            "(bf16[1,1024], bf16[16,1024])",
            """%a = bf16[1,1024] gather(%x, %i)
            %b = bf16[16,1024] negate(%x)
            ROOT %y = (bf16[1,1024], bf16[16,1024]) tuple(%a, %b)""",
            ALL + INDEX + ROW + ALL,
            id="gathered and read whole",
        ),
        pytest.param(
            "bf16[1,1024]",
            """%rows = bf16[16,1024] broadcast(%row)
            ROOT %y = bf16[1,1024] gather(%rows, %i)""",
            ROW + INDEX + ROW,
            id="gathered from a broadcast",
        ),
        pytest.param(
            "bf16[16384]",
            """%a = bf16[16,1024] dynamic-update-slice(%x, %row, %i, %i)
            ROOT %y = bf16[16384] bitcast(%a)""",
            ROW + INDEX + ROW,
            id="updated in place",
        ),
        pytest.param(
            "bf16[16,1024]",
            """%a = bf16[16,1024] negate(%x)
            ROOT %y = bf16[16,1024] dynamic-update-slice(%a, %row, %i, %i)""",
            ALL + ROW + INDEX + ALL,
            id="updated after a change to all of it",
        ),
    ],
)
def test_bytes_of_a_fusion(result, body, expected):
    fused = f"%fused () -> () {{{PARAMETERS}  {body}\n}}"
    assert counts(f"ROOT %y = {result} fusion(%x, %i, %row), calls=%fused", fused).hbm_bytes == expected


@pytest.mark.parametrize(("kind", "rows"), [("copy", 16), ("slice", 4)])
def test_a_prefetch_is_one_read_of_hbm(kind, rows):
    near = f"bf16[{rows},1024]{{1,0:S(1)}}"
    found = counts(
        f"""%start = ({near}, bf16[16,1024]{{1,0}}, u32[]{{:S(2)}}) {kind}-start(%x)
        %done = {near} {kind}-done(%start)
        ROOT %y = {near} negate(%done)"""
    )
    assert (found.hbm_bytes, found.on_chip_bytes) == (rows * ROW, 3 * rows * ROW)


def test_an_asynchronous_collective_counts_once():
    found = counts(
        """%start = (bf16[1,1024], bf16[4,1024]) all-gather-start(%row)
        ROOT %done = bf16[4,1024] all-gather-done(%start)"""
    )
    assert (found.hbm_bytes, found.collective_bytes) == (5 * ROW, 4 * ROW)


GPU_PROGRAM = """
%no () -> () {
  ROOT %kept = f32[] parameter(0)
}
%yes () -> () {
  %a = f32[] parameter(0)
  ROOT %sine = f32[] sine(%a)
}
%test () -> () {
  %b = f32[] parameter(0)
  ROOT %less = pred[] compare(%b, %b), direction=GT
}
%turn () -> () {
  %c = f32[] parameter(0)
  ROOT %choice = f32[] conditional(%c, %c, %c), true_computation=%yes, false_computation=%no, MARK_1
}
ENTRY %main () -> () {
  %d = f32[] parameter(0)
  %copied = f32[] copy(%d)
  ROOT %loop = f32[] while(%copied), condition=%test, body=%turn, metadata={op_name="jit(f)/site_0/while"}
}
""".replace("MARK_1", 'metadata={op_name="jit(f)/site_0/while/body/site_1/cond"}')

METADATA = "".join(
    f'thunk_info {{\n  profile_annotation: "{name}"\n  thunk_id: {number}\n}}\n'
    for number, name in enumerate(["copied", "loop", "less", "choice", "sine"], 1)
)
LOOP = """
001: kCopy [source | next=002 (1)] kCopy
002: kWhile [prev=001 (1) | sink]
condition:
    003: kCustomKernel [source | sink] kernel=less
  body:
"""
CHOICE = """
    004: kConditional [source | sink]
      false_branch:
        005: kCustomKernel [source | sink] kernel=sine
      true_branch:
        No thunks.
"""


def in_graph(thunks, indent=""):
    return f"{indent}000: kCommandBuffer [source | sink]" + thunks.replace("\n", "\n    ")


@pytest.mark.parametrize(
    ("sequence", "waits"),
    [(LOOP + CHOICE, 6 + 5), (LOOP + in_graph(CHOICE, "    "), 6), (in_graph(LOOP + CHOICE), 0)],
    ids=["no graph", "the branch in a graph", "one graph"],
)
def test_launches_and_host_waits(sequence, waits):
    route = {0: Site(1, [5]), 1: Site(5, [3, 2])}
    found = Counts.of(Module.of(GPU_PROGRAM), route, read_thunks(sequence, METADATA))
    assert (found.launches, found.waits) == (1 + 6 + 2, waits)


def test_thunks_that_cannot_be_read_are_refused():
    with pytest.raises(ValueError, match="cannot tell which instruction"):
        read_thunks(LOOP, "")
    with pytest.raises(ValueError, match="found no thunks"):
        read_thunks("another format", METADATA)


def test_only_a_count_above_its_bound_is_a_fault(monkeypatch):
    case = Case("h100", "sample", "top_k")
    monkeypatch.setattr(bounds, "BOUNDS", {case: Figures(moved=2, launches=30)})
    assert bounds.faults(case, Figures(moved=2, temporary=99, launches=31)) == [
        "h100 sample top_k bfloat16: launches is 31, above its bound of 30"
    ]


def test_a_loop_of_known_length_neither_tests_nor_waits():
    text = GPU_PROGRAM.replace("body=%turn", 'body=%turn, backend_config={"known_trip_count":{"n":"5"}}')
    thunks = read_thunks(LOOP + in_graph(CHOICE, "    "), METADATA)
    found = Counts.of(Module.of(text), {1: Site(5, [3, 2])}, thunks)
    assert (found.launches, found.waits) == (1 + 2, 0)


def test_an_asynchronous_thunk_is_one_launch_named_by_its_start():
    sequence = "001: kAsyncStart [source]\n    009: kAllGather [source]\n002: kAsyncDone [sink]"
    assert read_thunks(sequence, METADATA) == [("AllGather", "copied", False)]
