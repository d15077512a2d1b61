"""Real weights with an adapter on every linear layer: log-probs against PEFT's."""

from pathlib import Path

import openai
import pytest
import torch
from peft import LoraConfig, get_peft_model
from serving import serve
from test_published import GRANITE, TEXT
from transformers import AutoModelForCausalLM, AutoTokenizer

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
EXPERTS = ["experts.gate_up_proj", "experts.down_proj"]


@pytest.mark.parametrize(("model", "parameters"), [(SMOL, None), (GRANITE, EXPERTS)], ids=["smol", "granite"])
@torch.no_grad()
def test_logprobs_are_within_half_again_of_what_peft_loses_in_bf16(
    model: str, parameters: list[str] | None, tmp_path: Path
) -> None:
    torch.manual_seed(1)
    ids = torch.tensor([AutoTokenizer.from_pretrained(model).encode(TEXT)])

    def score(scorer: torch.nn.Module) -> torch.Tensor:
        return scorer(ids).logits[0, :-1].float().log_softmax(-1).gather(1, ids[0, 1:, None])[:, 0]

    base = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    without = score(base)
    config = LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", target_parameters=parameters)
    adapted = get_peft_model(base, config).eval()
    for name, tensor in adapted.named_parameters():
        if "lora_B" in name:
            tensor.normal_(0, 0.02)
    adapted.save_pretrained(tmp_path)
    in_f32 = score(adapted)
    in_bf16 = score(adapted.bfloat16())
    del base, adapted

    with serve(model, f"--adapter=tuned={tmp_path}") as address:
        client = openai.OpenAI(base_url=f"http://{address}/v1", api_key="unused", max_retries=0)
        reply = client.completions.create(
            model="tuned", prompt=ids[0].tolist(), echo=True, logprobs=0, max_tokens=0
        )
    served = torch.tensor(reply.choices[0].logprobs.token_logprobs[1:])
    error, limit, effect = ((found - in_f32).abs().mean().item() for found in (served, in_bf16, without))
    print(f"{model}: mean error {error:.4f}; PEFT in bf16 {limit:.4f}; the adapter's own effect {effect:.4f}")
    assert error < 1.5 * limit and error < effect / 3
