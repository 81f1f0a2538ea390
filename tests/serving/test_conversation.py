"""What a chat keeps of its history."""

import pytest
from support import exactly, generator

from jax_slowfast.demo.problems import MOST_SHOTS, final_number, unseen_chats
from jax_slowfast.errors import PromptTooLong
from jax_slowfast.serving.conversation import Conversation


def result_of(conversation, text):
    *_, frame = conversation.ask(text, lambda: False)
    return frame.result


def test_a_full_chat_with_a_causal_model_seldom_computes_its_history_anew(monkeypatch, caplog):
    model = generator("nemotron-tiny")

    def plainly(request, *_, **__):
        text = " ".join(message["content"] for message in request.messages or ())
        return request.prompt_ids or model.checkpoint.tokenizer.encode(text)

    monkeypatch.setattr(type(model.encoder), "prompt", staticmethod(plainly))
    settings = exactly(sampler="autoregressive", gen_length=4, min_length=4)
    conversation = Conversation(model, settings, max_prompt_tokens=64)
    computed = [result_of(conversation, f"w{n} w9").rows_computed for n in range(10, 40)]
    # A turn adds 6 tokens, so the first to overflow is the 12th, and then every 6th or so.
    anew = [turn for turn, positions in enumerate(computed) if positions > 6]
    assert anew == [11, 17, 23, 29] and max(computed) <= 32 + 3
    assert caplog.text.count("no longer fits") == len(anew)


def test_a_chat_too_long_to_tokenise_drops_turns_and_only_a_huge_message_is_refused():
    settings = exactly(sampler="threshold", threshold=0.95, gen_length=48)
    conversation = Conversation(generator("demo"), settings, max_prompt_tokens=1024)
    huge = "Tom has 9 coins. " * 5000
    conversation._history = [{"role": role, "content": huge} for role in ("user", "assistant")]
    assert conversation._fitted("Hi")[0] == []
    with pytest.raises(PromptTooLong, match="characters exceed"):
        conversation._fitted(huge)
    with pytest.raises(PromptTooLong, match="characters exceed"):
        Conversation(generator("demo"), settings, system=huge, max_prompt_tokens=1024)


@pytest.mark.slow
def test_the_demo_still_answers_after_more_turns_than_it_was_trained_on():
    settings = exactly(sampler="threshold", threshold=0.95, gen_length=48)
    conversation = Conversation(generator("demo"), settings, max_prompt_tokens=1024)
    for _, problem in unseen_chats(3 * MOST_SHOTS, shots=0, seed=1):
        assert final_number(result_of(conversation, problem.question).text) == problem.answer
