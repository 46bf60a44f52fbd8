import pytest
import torch
import transformers as hf

WIDTHS = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2}
TOKENS = {"vocab_size": 40, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
MODELS = {
    "bert": lambda: hf.BertForMaskedLM(hf.BertConfig(num_hidden_layers=2, **WIDTHS, **TOKENS)),
    "distilbert": lambda: hf.DistilBertForSequenceClassification(
        hf.DistilBertConfig(dim=16, hidden_dim=24, n_heads=2, n_layers=2, **TOKENS)
    ),
    "gpt2": lambda: hf.GPT2LMHeadModel(
        hf.GPT2Config(n_embd=16, n_head=2, n_layer=2, n_positions=32, **TOKENS)
    ),
    "t5": lambda: hf.T5ForConditionalGeneration(
        hf.T5Config(
            d_model=16,
            d_kv=8,
            d_ff=24,
            num_heads=2,
            num_layers=2,
            decoder_start_token_id=0,
            **TOKENS,
        )
    ),
    "llama": lambda: hf.LlamaForCausalLM(
        hf.LlamaConfig(num_hidden_layers=2, num_key_value_heads=1, **WIDTHS, **TOKENS)
    ),
    "vit": lambda: hf.ViTForImageClassification(
        hf.ViTConfig(num_hidden_layers=2, image_size=8, patch_size=4, **WIDTHS)
    ),
}


@pytest.fixture
def tiny():
    """Builds a tiny model by name. No parameter is left at a constant that could hide a fault."""

    def build(name):
        model = MODELS[name]().eval()
        with torch.no_grad():
            for parameter in model.parameters():
                parameter.add_(torch.randn_like(parameter), alpha=0.2)
        return model

    return build


@pytest.fixture(params=MODELS)
def model(request, tiny):
    return tiny(request.param)


@pytest.fixture
def logits():
    """The logits of a model on fixed inputs, with padding."""

    def run(model):
        generator = torch.Generator().manual_seed(1)
        if model.main_input_name == "pixel_values":
            return model(torch.randn(2, 3, 8, 8, generator=generator).to(model.dtype)).logits
        ids = torch.randint(3, 40, (2, 6), generator=generator)
        mask = torch.arange(6) < torch.tensor([[6], [4]])
        decoder = {"decoder_input_ids": ids[:, :3]} if model.config.is_encoder_decoder else {}
        return model(input_ids=ids, attention_mask=mask.long(), **decoder).logits

    return run
