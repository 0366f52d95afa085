import pytest
import torch
from clearattn.ops.captures import load_capture, save_capture
from safetensors.torch import save_file


@pytest.fixture
def qkv():
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(1, 2, tokens, 8, generator=generator) for tokens in (5, 7, 7)]


@pytest.fixture
def saved(tmp_path):
    def save(tensors, **metadata):
        path = tmp_path / "call.safetensors"
        tensors = tensors if isinstance(tensors, dict) else dict(zip("qkv", tensors, strict=True))
        save_file({name: x.contiguous().clone() for name, x in tensors.items()}, path, metadata or None)
        return path

    return save


def assert_holds(capture, qkv):
    for loaded, original in zip(capture[:3], qkv, strict=True):
        torch.testing.assert_close(loaded, original.cpu(), rtol=0, atol=0)


def test_round_trip_of_views_into_one_fused_projection(tmp_path, device):
    q, k, v = torch.randn(2, 9, 3, 4, 8, device=device).bfloat16().permute(2, 0, 3, 1, 4)
    mask = (torch.arange(9, device=device) < 6).expand(2, 4, 9, 9)
    path = tmp_path / "new folder" / "call.safetensors"
    save_capture(path, q, k[:, :2], v[:, :2], attn_mask=mask, scale=1 / 3, is_causal=True)
    capture = load_capture(path)
    assert_holds(capture, (q, k[:, :2], v[:, :2]))
    assert (capture.scale, capture.is_causal) == (1 / 3, True)
    assert capture.attn_mask.tolist() == [[[[True] * 6 + [False] * 3]]]


def test_our_own_files_are_never_taken_for_another_layout(tmp_path):
    x = torch.randn(3, 20, 12, 8)
    save_capture(tmp_path / "short.safetensors", x, x, x)
    assert_holds(load_capture(tmp_path / "short.safetensors", layout="NHD"), (x, x, x))


def test_version_1_stays_readable(saved, qkv):
    tensors = dict(zip("qkv", qkv, strict=True)) | {"attn_mask": torch.full((5, 7), -2.0)}
    capture = load_capture(saved(tensors, clearattn_capture="1", scale="0.25", causal="true"))
    assert_holds(capture, qkv)
    assert (capture.attn_mask.mean(), capture.scale, capture.is_causal) == (-2, 0.25, True)


def test_a_refused_save_leaves_the_old_file(saved, qkv):
    path = saved(qkv)
    with pytest.raises(ValueError, match="do not fit together"):
        save_capture(path, qkv[0], qkv[1], qkv[0])
    assert_holds(load_capture(path), qkv)


@pytest.mark.parametrize(
    "names", ["q,k,v", "Q,K,V", "query,key,value", "query_states, Key States,value-states", "a.0.q,a.0.k,a.0.v"]
)
def test_spellings_of_the_tensors(saved, qkv, names):
    capture = load_capture(saved(dict(zip(names.split(","), qkv, strict=True))))
    assert_holds(capture, qkv)
    assert capture[3:] == (None, None, False)


@pytest.mark.parametrize(
    ("metadata", "expected"),
    [
        ({"scale": " 0.125 ", "causal": "True"}, (0.125, True)),
        ({"SM_Scale": "1e-1", "is_causal": "0"}, (0.1, False)),
        ({"scale": "None", "Causal": " yes"}, (None, True)),
    ],
)
def test_spellings_of_the_settings(saved, qkv, metadata, expected):
    assert load_capture(saved(qkv, **metadata))[4:] == expected


def test_settings_as_tensors_and_an_integer_mask(saved, qkv):
    extras = {"scale": torch.tensor(0.5), "is_causal": torch.tensor(True), "mask": torch.tensor([[1] * 6 + [0]])}
    capture = load_capture(saved(dict(zip("qkv", qkv, strict=True)) | extras))
    assert capture[4:] == (0.5, True)
    assert capture.attn_mask.dtype == torch.bool and capture.attn_mask.sum() == 6


@pytest.mark.parametrize(
    ("reshape", "metadata", "layout"),
    [
        (lambda x: x[0], {}, None),
        (lambda x: x.transpose(1, 2), {"layout": "nhd"}, "HND"),
        (lambda x: x.transpose(1, 2), {}, "NHD"),
        (lambda x: x[0].transpose(0, 1), {}, "NHD"),
        (lambda x: x.transpose(1, 2).flatten(2), {"heads": "2"}, None),
        (lambda x: x.transpose(1, 2).flatten(2)[0], {"num_heads": "2"}, None),
    ],
)
def test_other_arrangements_of_the_axes(saved, qkv, reshape, metadata, layout):
    assert_holds(load_capture(saved(list(map(reshape, qkv)), **metadata), layout=layout), qkv)


def test_two_axes_are_one_head(saved, qkv):
    assert_holds(load_capture(saved([x[0, 0] for x in qkv]), layout="NHD"), [x[:, :1] for x in qkv])


GOOD = torch.ones(1, 2, 5, 8)
CALL = {"q": GOOD, "k": GOOD, "v": GOOD}


@pytest.mark.parametrize(
    ("tensors", "metadata", "message"),
    [
        ({"q": GOOD, "to_k.weight": GOOD}, {}, "lacks the tensors k, v; it holds 'q', 'to_k.weight'"),
        (CALL | {"query": GOOD}, {}, "q could be any of 'q', 'query'"),
        (CALL, {"clearattn_capture": "2"}, "format '2' is newer"),
        (CALL, {"scale": "0,125"}, "scale must be a number"),
        (CALL, {"scale": "nan"}, "scale must be finite"),
        (CALL, {"causal": "maybe"}, "causal must be true or false"),
        (CALL, {"layout": "BCHW"}, "layout must be HND or NHD"),
        ([GOOD.transpose(1, 2)] * 3, {}, "say which with --layout"),
        ([torch.ones(1, 5, 512)] * 3, {}, "add the metadata 'heads'"),
        ([torch.ones(1, 5, 512)] * 3, {"heads": "7"}, "heads must divide"),
        ([GOOD[0]] * 3, {"heads": "2"}, "heads first or last"),
        (CALL | {"k": GOOD[0]}, {}, "must all have 2, 3 or 4 axes"),
        (CALL | {"v": GOOD[:, :, :4]}, {}, "do not fit together"),
        (CALL | {"k": GOOD.to(torch.int8)}, {}, "k must hold floating-point"),
        (CALL | {"mask": torch.ones(3, 5)}, {}, "does not broadcast"),
        (CALL | {"mask": torch.full((5,), -100)}, {}, "integer attn_mask"),
    ],
)
def test_what_is_wrong_is_named(saved, tensors, metadata, message):
    with pytest.raises(ValueError, match=f"call.safetensors: .*{message}"):
        load_capture(saved(tensors, **metadata))


def test_other_files(saved, tmp_path):
    path = saved(CALL)
    for content in (path.read_bytes()[:-9], b"", b"q,k,v\n1,2,3\n"):
        path.write_bytes(content)
        with pytest.raises(ValueError, match="not a safetensors file, or cut short"):
            load_capture(path)
    with pytest.raises(ValueError, match="no such file"):
        load_capture(tmp_path / "absent")
