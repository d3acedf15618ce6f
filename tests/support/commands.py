"""Fixtures for the command line. ``run`` does the child's work in this process, which saves its imports."""

import sys
from pathlib import Path

import pytest
import tokenizers
import transformers
from models import tiny_llama

from trtquant.cli import child, worker
from trtquant.cli.main import main

SOURCES = """
import os, signal, time
import torch
from torch import nn

def dense():
    print("chatter")
    return nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 64)).half(), (torch.randn(4, 64).half(),)

def modelopt(loop):
    import modelopt.torch.quantization as mtq
    model, inputs = dense()
    return mtq.quantize(model, mtq.FP8_DEFAULT_CFG, loop and (lambda m: m(*inputs))), inputs

def uncalibrated():
    return modelopt(None)

def nan_scale():
    model, inputs = modelopt(True)
    model[2].input_quantizer._amax.fill_(float("nan"))
    return model, inputs

def empty():
    model, inputs = dense()
    return model.to("meta"), inputs

def only_a_model():
    return dense()[0]

def broken():
    raise ValueError("no such layer")

def crashing_builder():
    import trtquant.backend.builder
    trtquant.backend.builder.build_plan = lambda *_, **__: os.kill(os.getpid(), signal.SIGSEGV)
    return dense()

def killed_while_saving():
    os.fsync = lambda _: os.kill(os.getpid(), signal.SIGKILL)
    return dense()

def waiting():
    with open("pid", "w") as file:
        file.write(f"{os.getpid()}\\n")
    time.sleep(120)
"""
COMMAND = [sys.executable, "-m", "trtquant"]


@pytest.fixture
def workplace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("sources.py").write_text(SOURCES)


@pytest.fixture
def run(monkeypatch, capsys):
    def work(job, on_text=None):
        pieces = []
        try:
            return worker._work(job, pieces.append)
        finally:
            capsys.readouterr()
            for piece in pieces:
                on_text(piece)

    def run(line):
        capsys.readouterr()
        return (main(line.split() if isinstance(line, str) else line), *capsys.readouterr())

    monkeypatch.setattr(child, "run", work)
    return run


@pytest.fixture
def llama():
    tiny_llama().save_pretrained("llama")
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({c: i for i, c in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained("llama")
