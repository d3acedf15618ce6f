"""Which reference ``trtquant.check`` has for a model that was loaded from a checkpoint."""

import pytest
import torch
from hub_directories import IDS, NF4, by_transformers, export, llama
from models import mlp
from optimum import quanto
from saved import ONLY_IN_FILES, compressed, empty_like

import trtquant
from trtquant.testing import assert_matches_eager


def by_quanto(directory):
    quanto.QuantizedModelForCausalLM.quantize(llama(), weights="qint4", exclude="lm_head").save_pretrained(
        directory
    )


def by_compressed_tensors(directory):
    model = llama()
    model.config.save_pretrained(directory)
    compressed("FP8_DYNAMIC")(model, IDS, directory)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("save", "kind"),
    [
        (lambda directory: by_transformers(directory, llama(), **NF4), "eager"),
        (by_quanto, "eager"),
        (by_compressed_tensors, "eager"),
        (lambda directory: export(directory, "NVFP4_DEFAULT_CFG"), "reader"),
    ],
    ids=["bitsandbytes", "quanto", "compressed-tensors", "modelopt"],
)
def test_a_checkpoint_is_loaded_again_by_its_library_if_one_can(save, kind, tmp_path):
    save(tmp_path)
    for target in ("sm120", "sm80"):
        result = assert_matches_eager(trtquant.load(tmp_path), (IDS,), target=target)
        assert (result.reference, len(result.layers)) == (kind, 7)


def test_a_single_file_has_our_reader_on_both_sides(tmp_path):
    x, dense = torch.randn(2, 256).half(), mlp(256)
    empty = empty_like(dense)
    ONLY_IN_FILES["AWQ"].quantize(dense, x, tmp_path)
    result = trtquant.check(trtquant.load(tmp_path, into=empty), (x,), target="sm120")
    assert (result.passed, result.reference) == (True, "reader")
    with pytest.raises(trtquant.TrtQuantError, match="only reference is reader"):
        trtquant.check(empty, (x,), target="sm120", reference="eager")
