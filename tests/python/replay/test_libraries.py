"""Models of other libraries, as they are: each step replays whole, or its model does if the step logs."""

import time

import pytest
import torch
from support.eager import assert_agrees

import wholestep

TOKENS = 50


def transformer(name, head, **sizes):
    transformers = pytest.importorskip("transformers")
    config = getattr(transformers, f"{name}Config")(vocab_size=TOKENS, **sizes)
    model = getattr(transformers, name + head)(config)

    def batch(call):
        tokens = torch.randint(1, TOKENS, (2, 6))
        mask = torch.ones(2, 6, dtype=torch.int64)
        mask[1, 6 - call % 2 * 2 :] = 0  # libraries drop a mask that hides nothing
        return {"input_ids": tokens, "attention_mask": mask, "labels": tokens}

    return model, batch, lambda given: model(**given).loss


LAYER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}


def adapted():
    peft = pytest.importorskip("peft")
    base, batch, _ = transformer("Llama", "ForCausalLM", **LAYER)
    model = peft.get_peft_model(base, peft.LoraConfig(r=2, task_type="CAUSAL_LM", lora_dropout=0.1))
    return model, batch, lambda given: model(**given).loss


def classifier(model):
    return model, lambda _: torch.randn(2, 3, 32, 32), lambda given: model(given).square().mean()


MODELS = {
    "bert": lambda: transformer("Bert", "ForMaskedLM", **LAYER),
    "gpt2": lambda: transformer(
        "GPT2", "LMHeadModel", n_embd=16, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0
    ),
    "llama": lambda: transformer("Llama", "ForCausalLM", **LAYER),
    "t5": lambda: transformer(
        "T5",
        "ForConditionalGeneration",
        d_model=16,
        d_kv=8,
        d_ff=16,
        num_layers=1,
        num_heads=2,
        decoder_start_token_id=0,
    ),
    "lora": adapted,
    "torchvision": lambda: classifier(pytest.importorskip("torchvision.models").squeezenet1_1(num_classes=4)),
    "timm": lambda: classifier(
        pytest.importorskip("timm").create_model("vit_tiny_patch16_224", img_size=32, depth=1, num_classes=4)
    ),
}


@pytest.mark.parametrize("logs", [False, True], ids=["whole", "logging"])
@pytest.mark.parametrize("name", MODELS)
def test_a_model_replays(name, logs, monkeypatch):
    if logs:
        monkeypatch.setenv("WHOLESTEP_INTERPRET", "1")  # regions need no compiler
    MODELS[name]()  # an import may draw random numbers

    def body(jit):
        model, batch, loss_of = MODELS[name]()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

        @jit
        def step(given):
            if logs:
                time.time()
            optimizer.zero_grad()
            loss = loss_of(given)
            loss.backward()
            optimizer.step()
            return loss.detach()

        return [step(batch(call)) for call in range(10)], model.state_dict()

    step = assert_agrees(body).step
    replayed, refusals = step._list_regions()
    assert (len(replayed), refusals) == (1, []) if logs else step._replays >= 3, step._replay_refusal


@pytest.mark.filterwarnings("ignore:.*CUDA is not available")
def test_a_step_that_enters_autocast_for_cuda_replays():
    """With the CUDA build of torch, that asks the driver."""

    @wholestep.compile
    def step(x):
        with torch.autocast("cuda", torch.bfloat16, enabled=torch.cuda.is_available()):
            return x * 2

    assert [step(torch.ones(2)).tolist() for _ in range(6)] == [[2, 2]] * 6
    assert wholestep.stats(step).replays, wholestep.stats(step).refusals
