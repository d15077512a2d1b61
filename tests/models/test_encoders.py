"""Real encoders: an image against transformers, and embeddings and scores against sentence-transformers."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import baton
import pytest
import torch
from baton.v1.inference_pb2 import TokenizeRequest
from PIL import Image, ImageDraw, ImageFont
from sentence_transformers import CrossEncoder, SentenceTransformer
from serving import free_address, serve
from test_published import TEXT
from transformers import AutoModelForImageTextToText, AutoProcessor

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
CROSS_ENCODER = "cross-encoder/ms-marco-MiniLM-L6-v2"
QUESTION = "Describe this image."
# The last is longer than any of the models takes.
PASSAGES = [
    "A cat purrs when it is content.",
    "Spring tides come at new and at full moon.",
    "  Die Flut kommt zweimal täglich, 潮は一日に二度満ちる 🌊\n",
    "The MOON orbits the Earth once in 27.3 days.",
    "Tide is a brand of laundry detergent.",
    'fn main() { println!("{}", 6 * 7); }',
    TEXT,
    TEXT * 8,
]


@contextmanager
def connect(model: str) -> Iterator[baton.Client]:
    address = free_address()
    with serve(model, grpc=address), baton.Client(address) as client:
        yield client


def banner(width: int, height: int, file_format: str) -> bytes:
    picture = Image.new("RGB", (width, height), "white")
    draw = ImageDraw.Draw(picture)
    draw.circle((height / 2, height / 2), height / 3, fill="red")
    draw.text((height, height / 4), "HARBOUR", fill="navy", font=ImageFont.load_default(height / 2))
    file = io.BytesIO()
    picture.save(file, file_format)
    return file.getvalue()


def ask(file: bytes) -> list[baton.Message]:
    message = baton.Message(role="user", parts=[baton.image_part(file), baton.text_part(QUESTION)])
    return [message]


def process(processor: Any, file: bytes) -> Any:
    content = [{"type": "image"}, {"type": "text", "text": QUESTION}]
    text = processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
    return processor(text=[text], images=[[Image.open(io.BytesIO(file))]], return_tensors="pt")


@pytest.fixture(scope="module")
def smolvlm() -> Iterator[baton.Client]:
    with connect(SMOLVLM) as client:
        yield client


@pytest.mark.parametrize("size", [(800, 200), (640, 480), (31, 47), (1170, 2532), (2049, 2047)])
def test_an_image_has_the_tokens_that_transformers_gives_it(
    smolvlm: baton.Client, size: tuple[int, int]
) -> None:
    file = banner(*size, "JPEG")
    reply = smolvlm.call(lambda stub: stub.Tokenize, TokenizeRequest(messages=ask(file)))
    assert reply.token_ids == process(AutoProcessor.from_pretrained(SMOLVLM), file)["input_ids"][0].tolist()


@torch.no_grad()
def test_an_answers_logprobs_are_within_half_again_of_what_transformers_loses_in_bf16(
    smolvlm: baton.Client,
) -> None:
    # Its shape makes five tiles, which is the fewest.
    file = banner(800, 200, "PNG")
    sampling = baton.Sampling(temperature=1, seed=1)
    request = baton.GenerateRequest(
        messages=ask(file), max_tokens=64, min_tokens=64, sampling=sampling, logprobs=True
    )
    (choice,) = smolvlm.call(lambda stub: stub.Complete, request).choices
    answer = torch.tensor(list(choice.token_ids))
    inputs = process(AutoProcessor.from_pretrained(SMOLVLM), file)
    ids = torch.cat([inputs["input_ids"][0], answer[:-1]])[None]

    def score(dtype: torch.dtype) -> torch.Tensor:
        model = AutoModelForImageTextToText.from_pretrained(SMOLVLM, dtype=dtype)
        pixels = inputs["pixel_values"].to(dtype)
        logits = model(input_ids=ids, pixel_values=pixels, logits_to_keep=len(answer)).logits
        return logits[0].float().log_softmax(-1).gather(1, answer[:, None])[:, 0]

    served = torch.tensor([token.logprob for token in choice.logprobs])
    in_f32, in_bf16 = score(torch.float32), score(torch.bfloat16)
    error, limit = ((found - in_f32).abs().mean().item() for found in (served, in_bf16))
    print(f"{SMOLVLM}: mean error {error:.4f}; transformers in bf16 {limit:.4f}; it says {choice.text!r}")
    assert error < 1.5 * limit


@pytest.mark.parametrize("model", ["sentence-transformers/all-MiniLM-L6-v2", "intfloat/e5-small-v2"])
def test_embeddings_are_those_of_sentence_transformers(model: str) -> None:
    texts = ["", *PASSAGES]
    reference = SentenceTransformer(model, device="cpu")
    wanted = reference.encode(texts, convert_to_tensor=True)
    with connect(model) as client:
        with pytest.raises(baton.ContextTooLong):
            client.embed(baton.EmbedRequest(inputs=texts))
        reply = client.embed(baton.EmbedRequest(inputs=texts, truncate_tokens=9999))
        alone = client.embed(baton.EmbedRequest(inputs=[TEXT]))
    served = torch.tensor([list(embedding.values) for embedding in reply.embeddings])
    cosine = torch.cosine_similarity(served, wanted).min().item()
    print(f"{model}: the lowest cosine is {cosine:.6f}")
    assert cosine >= 0.9995
    assert torch.allclose(served.norm(dim=1), wanted.norm(dim=1), rtol=1e-3)
    assert alone.embeddings[0] == reply.embeddings[texts.index(TEXT)]


def test_a_cross_encoder_gives_the_order_of_sentence_transformers() -> None:
    query = "When are the tides strongest?"
    wanted = CrossEncoder(CROSS_ENCODER, device="cpu").rank(query, PASSAGES)
    with connect(CROSS_ENCODER) as client:
        results = client.rerank(
            baton.RerankRequest(query=query, documents=PASSAGES, truncate_tokens=9999)
        ).results
    error = max(abs(ours.relevance_score - theirs["score"]) for ours, theirs in zip(results, wanted))
    print(
        f"{CROSS_ENCODER}: scores from {results[0].relevance_score:.2f} to {results[-1].relevance_score:.2f}"
    )
    print(f"the largest error is {error:.4f}")
    assert [result.index for result in results] == [entry["corpus_id"] for entry in wanted]
    assert error < 0.1
