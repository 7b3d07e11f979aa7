"""Scripts on a GPU. Each starts a Python of its own, since CUDA does not survive a fork."""

import os

import pytest
from scripting import Scripts

pytestmark = pytest.mark.gpu

ON_GPU = "model.cuda(); plain = batch; batch = lambda step: [t.cuda() for t in plain(step)]"
ATTENTION = """
class Attention(nn.Linear):
    factor = 1.0

    def forward(self, x):
        q, k, v = super().forward(x).view(-1, 3, 2, 11, 8).unbind(1)
        y = F.scaled_dot_product_attention(q, k, v, dropout_p=0.1, is_causal=True).flatten(1)
        return y * self.factor

model = nn.Sequential(Attention(8, 528), nn.Dropout(0.1), nn.Linear(176, 4))
steps = range(2)
"""
AUTOCAST = "model.forward = torch.autocast('cuda', torch.bfloat16)(model.forward)"
CONVOLUTION = """
class Patches(nn.Conv2d):
    def forward(self, x):
        return super().forward(x.view(-1, 2, 2, 2).repeat(1, 32, 2, 2)).flatten(1)

model = nn.Sequential(Patches(64, 8, 3), nn.Linear(32, 4))
steps = range(1)
"""
# As on a real GPU, a copy to the host fails during the capture.
CAPTURE = """
def after():
    def refuse(tensor):
        raise RuntimeError("operation not permitted when stream is capturing")

    x, y = batch(0)
    torch.cuda.is_current_stream_capturing, torch.Tensor.cpu = lambda: True, refuse
    model(x * 2)
    open("survived", "w").close()

steps = range(1)
"""


@pytest.fixture
def scripts(cli, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    return Scripts(cli)


def test_a_script_on_the_gpu_against_a_trace_from_the_cpu(scripts):
    scripts.against(ATTENTION, ON_GPU).is_("rounding", "device cpu -> cuda")


def test_attention_with_dropout_has_a_float64_run(scripts, monkeypatch):
    monkeypatch.setenv("STANDIN_ATOMICS", "1")
    scripts.record(ATTENTION, ON_GPU)
    scripts.replay(ATTENTION, ON_GPU).agrees()
    scripts.replay(ATTENTION, ON_GPU, AUTOCAST).is_("rounding")
    scripts.replay(ATTENTION).is_("rounding", "device cuda -> cpu")
    scripts.replay(ATTENTION, ON_GPU, "Attention.factor = 1.02").finds((0, "forward", "0"))


def test_cudnns_default_tf32_is_rounding(scripts):
    scripts.record(CONVOLUTION, ON_GPU)
    scripts.replay(CONVOLUTION, ON_GPU, "torch.set_float32_matmul_precision('high')").is_(
        "rounding"
    )


def test_a_script_that_captures_a_graph_runs_to_its_end(scripts, tmp_path):
    done = scripts.record(ON_GPU, CAPTURE, options=["--steps", "3"])
    assert "recorded 1 training step" in done.stderr and (tmp_path / "survived").exists()
    scripts.replay(ON_GPU, CAPTURE).is_("inconclusive", "CUDA graph")


def test_a_fused_optimizer_against_a_plain_one(scripts):
    fused = "optimizer_of = lambda: torch.optim.AdamW(model.parameters(), lr=1e-2, fused=True)"
    scripts.record(ON_GPU, fused)
    scripts.replay(ON_GPU).agrees()


RECURRENT = """
class Recurrent(nn.{}):
    def forward(self, x):
        return super().forward(x.view(8, 4, 2))[0][:, -1]

model = nn.Sequential(Recurrent(2, 8, 2, batch_first=True, bidirectional=True), nn.Linear(16, 4))
steps = range(2)
"""


@pytest.mark.skipif("STANDIN_CUDA" in os.environ, reason="needs cuDNN")
@pytest.mark.parametrize("kind", ["LSTM", "GRU"])
def test_cudnns_recurrent_layers_against_the_cpu(scripts, kind):
    scripts.record(script := RECURRENT.format(kind), ON_GPU)
    scripts.replay(script).agrees()
    scripts.record(script, trace="of_cpu")
    scripts.replay(script, ON_GPU, trace="of_cpu").agrees()
