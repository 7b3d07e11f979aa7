from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import torch
from following import IDS
from ggufs import write
from reading import blocks

from twinrun._backends import openvino

CASE = """\
import torch
from following import IDS
from llamas import llama

def model():
    torch.manual_seed(0)
    return llama(hidden_size=64, intermediate_size=96, use_cache=False)

def batch(step):
    return IDS, None
"""


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("block", blocks("sh", suite="engines"))
def test_the_docs_commands_succeed(reader, block):
    Path("case.py").write_text(CASE)
    exec(CASE, case := {})
    model = case["model"]().eval()
    write(model, Path("model.gguf"))
    openvino.require().save_model(openvino.convert(model, IDS), "model.xml")
    with torch.no_grad():
        safetensors.numpy.save_file({"logits": np.array(model(IDS).logits)}, "tensors.safetensors")
    reader.follow(block)
