"""Teaches a served model to write in capitals, by policy gradient. Baton rolls out, and PyTorch learns.

pip install torch peft ./clients/python
mkdir run && baton serve --model HuggingFaceTB/SmolLM2-135M-Instruct --allow-source ./run &
python examples/train.py HuggingFaceTB/SmolLM2-135M-Instruct run
"""

import argparse
from pathlib import Path

import baton
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

PROMPT = "The sign on the door said:"
ADAPTER = "policy"
TEMPERATURE = 1.2
ROLLOUTS, TOKENS = 32, 8


class Rollouts:
    """Each tensor has a row for each rollout. One that ends early is padded."""

    def __init__(self) -> None:
        self.tokens = torch.zeros(ROLLOUTS, TOKENS, dtype=torch.long)
        self.is_drawn = torch.zeros(ROLLOUTS, TOKENS, dtype=torch.bool)
        # Those of the distribution that each token was drawn from, so after the temperature.
        self.logprobs = torch.zeros(ROLLOUTS, TOKENS)
        self.rewards = torch.zeros(ROLLOUTS, 1)


def reward(text: str) -> float:
    return sum("A" <= letter <= "Z" for letter in text) / max(len(text), 1)


def roll_out(client: baton.Client, model: str, revision: str, prompt: list[int], seed: int) -> Rollouts:
    sampling = baton.Sampling(temperature=TEMPERATURE, seed=seed, ignore_model_defaults=True)
    request = baton.GenerateRequest(
        model=model,
        revision=revision,
        prompt_token_ids=prompt,
        sampling=sampling,
        n=ROLLOUTS,
        max_tokens=TOKENS,
        processed_logprobs=True,
    )
    choices = client.call(lambda stub: stub.Complete, request).choices

    rollouts = Rollouts()
    for row, choice in enumerate(choices):
        drawn = [token.logprob for token in choice.logprobs]
        # Score reads a whole rollout in one pass, and still gives the bits that decoding did.
        scoring = baton.ScoreRequest(
            model=model,
            revision=revision,
            prompt_token_ids=[*prompt, *choice.token_ids],
            first_position=len(prompt),
            sampling=sampling,
            processed_logprobs=True,
        )
        scored = [position.token.logprob for position in client.score(scoring)[:-1]]
        assert scored == drawn, f"Score gave {scored}, and the rollout {drawn}"

        rollouts.tokens[row, : len(drawn)] = torch.tensor(choice.token_ids)
        rollouts.logprobs[row, : len(drawn)] = torch.tensor(drawn)
        rollouts.is_drawn[row, : len(drawn)] = True
        rollouts.rewards[row] = reward(choice.text)
    return rollouts


def logprobs_of(policy: torch.nn.Module, prompt: list[int], tokens: torch.Tensor) -> torch.Tensor:
    inputs = torch.cat([torch.tensor(prompt).expand(len(tokens), -1), tokens[:, :-1]], dim=1)
    logits: torch.Tensor = policy(inputs, logits_to_keep=TOKENS).logits
    return (logits / TEMPERATURE).log_softmax(-1).gather(-1, tokens[..., None])[..., 0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", help="the hub id or folder of the model that the fleet serves")
    parser.add_argument(
        "folder", type=Path, help="for each step's weights; workers must be allowed to read it"
    )
    parser.add_argument("--router", default="localhost:50051")
    parser.add_argument("--steps", type=int, default=12)
    parser.add_argument("--learning-rate", type=float, help="default: 2e-3, or 2e-5 for the whole model")
    parser.add_argument("--whole-model", action="store_true", help="train all weights, and not an adapter")
    args = parser.parse_args()

    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    prompt = tokenizer.encode(PROMPT)
    policy = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    if not args.whole_model:
        policy = get_peft_model(policy, LoraConfig(r=8, lora_alpha=16, target_modules="all-linear"))
    learning_rate = args.learning_rate or (2e-5 if args.whole_model else 2e-3)
    optimizer = torch.optim.Adam(policy.parameters(), lr=learning_rate)

    with baton.Client(args.router) as client:
        for step in range(args.steps):
            # A worker may read a source again later, so each step has a folder of its own.
            source = str(args.folder.resolve() / f"step-{step}")
            policy.save_pretrained(source)
            if args.whole_model:
                tokenizer.save_pretrained(source)
                model, revision = "", client.update_weights(source).revision
            else:
                model, revision = ADAPTER, client.add_adapter(ADAPTER, source, replace=True).revision

            rollouts = roll_out(client, model, revision, prompt, seed=step)
            advantages = rollouts.rewards - rollouts.rewards.mean()
            # PyTorch rounds in other places than Baton. The ratio of their probabilities corrects for that.
            gaps = logprobs_of(policy, prompt, rollouts.tokens) - rollouts.logprobs
            loss = -(gaps.exp() * advantages)[rollouts.is_drawn].mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            gap = gaps[rollouts.is_drawn].abs().mean()
            print(f"step {step:2} reward {rollouts.rewards.mean():.3f} gap {gap:.4f} {revision}", flush=True)


if __name__ == "__main__":
    main()
