"""Hugging Face architectures from tiny configs: quiet under three variants, and one bug in each.

python benchmarks/architectures.py [--only llama,t5]
"""

import argparse
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
import transformers as hf

import twinrun

VOCABULARY, WIDTH = 96, 32
VARIANTS = ("attention:sdpa", "recompute", "fused-optimizer")
COMMON = {"hidden_size": WIDTH, "num_hidden_layers": 2, "num_attention_heads": 4}
TEXT = COMMON | {"vocab_size": VOCABULARY, "intermediate_size": 64, "max_position_embeddings": 32}
DECODER = TEXT | {"num_key_value_heads": 2, "head_dim": 8}
SPECIAL = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
SEQ2SEQ = SPECIAL | {
    "vocab_size": VOCABULARY,
    "d_model": WIDTH,
    "decoder_start_token_id": 1,
    **{f"{part}_layers": 2 for part in ("encoder", "decoder")},
    **{f"{part}_attention_heads": 4 for part in ("encoder", "decoder")},
    **{f"{part}_ffn_dim": 64 for part in ("encoder", "decoder")},
}


def text():
    """Three rows of tokens, the last one padded on the right."""
    ids = torch.randint(3, VOCABULARY, (3, 12))
    mask = torch.ones_like(ids)
    mask[-1, 9:] = 0
    return {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}


def translation():
    return text() | {"labels": torch.randint(3, VOCABULARY, (3, 7))}


def images():
    return {"pixel_values": torch.randn(3, 3, 32, 32), "labels": torch.randint(2, (3,))}


def spectrograms():
    return {
        "input_features": torch.randn(2, 16, 40),
        "labels": torch.randint(3, VOCABULARY, (2, 7)),
    }


def waveforms():
    return {"input_values": torch.randn(2, 800), "labels": torch.randint(3, VOCABULARY, (2, 5))}


def setting(name, value):
    def plant(module):
        assert hasattr(module, name), f"{type(module).__name__} has no {name}"
        setattr(module, name, value(getattr(module, name)) if callable(value) else value)

    return plant


def slightly_larger(name):
    return setting(name, lambda value: value * 1.001)


def gradient_scaled(module):
    module.register_full_backward_hook(lambda _, into, __: (into[0] * 1.001, *into[1:]))


def tanh_gelu(module):
    module.forward = torch.nn.GELU("tanh").forward


@dataclass(frozen=True)
class Architecture:
    kind: type
    config: hf.PretrainedConfig
    inputs: Callable[[], dict]
    where: str
    plant: Callable[[torch.nn.Module], object]
    phase: str = "forward"

    def healthy(self):
        def model():
            config = type(self.config).from_dict(self.config.to_dict())
            return self.kind.from_config(config, attn_implementation="eager")

        return twinrun.Case(
            model=model,
            batch=lambda step: (self.inputs(), None),
            loss=lambda output, _: output.loss,
            optimizer=lambda params: torch.optim.AdamW(params, lr=1e-3),
        )

    def faulty(self):
        """The bug comes with a harmless change, as it would in a real refactor."""
        case = self.healthy()

        def model():
            built = case.model()
            built.set_attn_implementation("sdpa")
            self.plant(built.get_submodule(self.where))
            return built

        return replace(case, model=model)


CAUSAL, MASKED = hf.AutoModelForCausalLM, hf.AutoModelForMaskedLM
TRANSLATOR, CLASSIFIER = hf.AutoModelForSeq2SeqLM, hf.AutoModelForImageClassification
ARCHITECTURES = {
    "gpt2": Architecture(
        CAUSAL,
        hf.GPT2Config(
            vocab_size=VOCABULARY, n_embd=WIDTH, n_layer=2, n_head=4, n_positions=32, **SPECIAL
        ),
        text,
        "transformer.h.1.ln_2",
        setting("eps", 1e-6),
    ),
    "llama": Architecture(
        CAUSAL,
        hf.LlamaConfig(**DECODER),
        text,
        "model.layers.1.self_attn",
        slightly_larger("scaling"),
    ),
    "qwen3": Architecture(
        CAUSAL,
        hf.Qwen3Config(**DECODER),
        text,
        "model.layers.0.self_attn.k_norm",
        setting("variance_epsilon", 1.1e-6),
    ),
    "gpt-neox": Architecture(
        CAUSAL, hf.GPTNeoXConfig(**TEXT), text, "gpt_neox.layers.1.mlp.act", tanh_gelu
    ),
    "mixtral": Architecture(
        CAUSAL,
        hf.MixtralConfig(**DECODER, num_local_experts=4),
        text,
        "model.layers.1.mlp.experts",
        gradient_scaled,
        "backward",
    ),
    "bert": Architecture(
        MASKED,
        hf.BertConfig(**TEXT),
        text,
        "bert.encoder.layer.1.output.LayerNorm",
        setting("eps", 1e-6),
    ),
    "roberta": Architecture(
        MASKED,
        hf.RobertaConfig(**TEXT),
        text,
        "roberta.encoder.layer.0.intermediate.intermediate_act_fn",
        tanh_gelu,
    ),
    "distilbert": Architecture(
        MASKED,
        hf.DistilBertConfig(vocab_size=VOCABULARY, dim=WIDTH, n_layers=2, n_heads=4, hidden_dim=64),
        text,
        "distilbert.transformer.layer.1.ffn.lin1",
        gradient_scaled,
        "backward",
    ),
    "t5": Architecture(
        TRANSLATOR,
        hf.T5Config(
            vocab_size=VOCABULARY,
            d_model=WIDTH,
            d_kv=8,
            d_ff=64,
            num_layers=2,
            num_heads=4,
            decoder_start_token_id=0,
        ),
        translation,
        "decoder.block.1.layer.1.layer_norm",
        setting("variance_epsilon", 1e-5),
    ),
    "bart": Architecture(
        TRANSLATOR,
        hf.BartConfig(**SEQ2SEQ, max_position_embeddings=32),
        translation,
        "model.decoder.layers.1.encoder_attn",
        slightly_larger("scaling"),
    ),
    "vit": Architecture(
        CLASSIFIER,
        hf.ViTConfig(**COMMON, intermediate_size=64, image_size=32, patch_size=8),
        images,
        "vit.layernorm",
        setting("eps", 1e-8),
    ),
    "dinov2": Architecture(
        CLASSIFIER,
        hf.Dinov2Config(**COMMON, image_size=32, patch_size=8, drop_path_rate=0.2),
        images,
        "dinov2.encoder.layer.1.norm1",
        setting("eps", 1.1e-6),
    ),
    "whisper": Architecture(
        hf.AutoModelForSpeechSeq2Seq,
        hf.WhisperConfig(
            **SEQ2SEQ, num_mel_bins=16, max_source_positions=20, max_target_positions=32
        ),
        spectrograms,
        "model.encoder.conv2",
        setting("padding_mode", "replicate"),
    ),
    "wav2vec2": Architecture(
        hf.AutoModelForCTC,
        hf.Wav2Vec2Config(
            **COMMON,
            vocab_size=VOCABULARY,
            intermediate_size=64,
            conv_dim=(16, 16),
            conv_kernel=(10, 4),
            conv_stride=(5, 4),
            num_conv_pos_embeddings=8,
            num_conv_pos_embedding_groups=2,
        ),
        waveforms,
        "wav2vec2.feature_extractor.conv_layers.0.layer_norm",
        setting("eps", 1e-6),
    ),
}


def shortfalls(architecture, steps=3):
    """Each wrong answer, in words."""
    healthy = architecture.healthy()
    for variant in VARIANTS:
        report = twinrun.compare(healthy, variant, steps=steps)
        if report.verdict not in ("identical", "rounding"):
            yield f"not quiet: {report}"
    report = twinrun.compare(healthy, architecture.faulty(), steps=steps)
    places = [(finding.phase, finding.where) for finding in report.findings]
    if places != [(architecture.phase, architecture.where)]:
        yield f"not placed at {architecture.where}: {report}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="comma-separated parts of names")
    parts = parser.parse_args().only.split(",")
    hf.logging.set_verbosity_error()
    chosen = {name: a for name, a in ARCHITECTURES.items() if any(part in name for part in parts)}
    right = 0
    for name, architecture in chosen.items():
        problems = list(shortfalls(architecture))
        right += not problems
        print(
            f"{name}: {'ok' if not problems else ''}",
            *problems,
            sep="\n" if problems else "",
            flush=True,
        )
    print(f"architectures right: {right}/{len(chosen)}")
    return int(not chosen or right < len(chosen))


if __name__ == "__main__":
    sys.exit(main())
