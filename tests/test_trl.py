"""A fine-tune with TRL and LoRA, recorded with padded batches and replayed in other layouts."""

import importlib

TUNES = """
    import datasets, peft, transformers, trl
    from llamas import llama
    from tokenizers import Tokenizer, models

    words = Tokenizer(models.WordLevel({str(n): n for n in range(64)}, "0"))
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="0", eos_token="2"
    )
    rows = [torch.randint(3, 64, (length,)).tolist() for length in (9, 5, 7, 6)]
    options = {"per_device_train_batch_size": 4, "max_length": 32}
    optimizer_of, steps = lambda: None, ()

    def after():
        trl.SFTTrainer(
            llama(),
            trl.SFTConfig(
                "out", max_steps=2, use_cpu=True, bf16=False, report_to=[], save_strategy="no",
                learning_rate=1e-2, **options
            ),
            train_dataset=datasets.Dataset.from_dict({"input_ids": rows}),
            processing_class=tokenizer,
            peft_config=peft.LoraConfig(r=4, init_lora_weights=False, task_type="CAUSAL_LM"),
        ).train()
"""
PACKED = "options |= {'packing': True, 'per_device_train_batch_size': 1}"
ACCUMULATED = "options |= {'gradient_accumulation_steps': 2, 'per_device_train_batch_size': 2}"
LEAKS = "transformers.masking_utils.find_packed_sequence_indices = lambda positions: None"


def test_packed_and_accumulated_against_padded(scripts):
    importlib.import_module("trl.trainer.sft_trainer")  # once, for all the forks
    scripts.record(TUNES)
    scripts.replay(TUNES, PACKED).agrees("token by token")
    scripts.replay(TUNES, ACCUMULATED).agrees("token by token")
    leak = scripts.replay(TUNES, PACKED, LEAKS).is_("diverged", "position 0")
    first = leak.report["findings"][0]
    assert (first["phase"], first["where"]) == (
        "forward",
        "base_model.model.model.layers.0.self_attn",
    )
