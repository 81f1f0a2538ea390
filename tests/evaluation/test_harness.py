"""The model, through the harness's own Python API."""

import lm_eval
import pytest
from evaluating import read_rows, results
from lm_eval.api.instance import Instance
from lm_eval.api.model import CachingLM
from lm_eval.api.registry import get_model
from lm_eval.api.task import ConfigurableTask
from lm_eval.tasks import TaskManager
from support import REFERENCE, generator

from jax_slowfast import TextModel
from jax_slowfast.config.settings import Settings
from jax_slowfast.demo.problems import final_number
from jax_slowfast.errors import InputError
from jax_slowfast.evaluation.requests import settings_for
from jax_slowfast.evaluation.tasks import built_in
from jax_slowfast.harness import SlowFastLM
from jax_slowfast.models.interface import Conventions

SHORT = {"sampler": "fixed", "gen_length": 16}


def tiny_lm(**settings):
    folder = str(REFERENCE / "llada-tiny")
    return SlowFastLM(folder, mesh="data=1", batch_size=1, **SHORT | settings)


def asking(*options):
    return [Instance("generate_until", {}, ("w1 w2", asked), 0) for asked in options]


@pytest.mark.slow
def test_the_harness_and_the_command_give_the_same_prompts_answers_and_score(tmp_path):
    found = lm_eval.simple_evaluate(
        model="slowfast",
        model_args="pretrained=demo,config=fast,gen_length=64,mesh=data=1",
        tasks=[ConfigurableTask(config=built_in.demo("demo", final_number, 8))],
        task_manager=TaskManager(include_defaults=False),
        num_fewshot=1,
        apply_chat_template=True,
        batch_size="auto",
        device="cuda:0",
    )
    flags = ["--tasks", "demo", "--limit", 8, "--shots", 1, "--config", "fast", "--gen-length", 64]
    ours = results(tmp_path, *flags, "--mesh", "data=1")["tasks"]["demo"]
    assert found["results"]["demo"]["exact_match,none"] == ours["score"] >= 0.75
    assert found["config"]["settings"] == ours["settings"]
    samples = read_rows(tmp_path / "demo.fast.samples.jsonl")
    assert [(row["arguments"][0][0], row["resps"][0]) for row in found["samples"]["demo"]] == [
        (row["prompt"], row["responses"]) for row in samples
    ]
    assert get_model("dummy")


def test_each_request_has_its_own_stop_strings_and_length():
    whole = TextModel(generator("llada-tiny")).generate("w1 w2", raw=True, **SHORT).text
    stop = whole.split()[3]
    options = {"max_gen_toks": 999}, {"until": stop}, {"until": ["none"], "max_gen_toks": 4}
    uncut, stopped, short = tiny_lm().generate_until(asking(*options))
    assert (uncut, stopped) == (whole, whole.partition(stop)[0])
    assert 0 < len(short.split()) <= 4


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"max_new_tokens": 5}, {"gen_length": 5}),
        ({"max_tokens": 5, "max_gen_toks": 7}, {"gen_length": 7}),
        ({"temperature": 0.7, "top_p": 0.9}, {"temperature": 0.7, "top_p": 0.9}),
        ({"temperature": 0.7, "do_sample": False}, {}),
        ({"temperature": None, "do_sample": True}, {"temperature": 1}),
    ],
    ids=str,
)
def test_a_tasks_options_mean_what_they_do_in_the_harness(options, expected):
    assert settings_for(*asking(options), Settings(), Conventions(mask_id=0)) == Settings(
        **expected
    )


@pytest.mark.parametrize(("own", "limit", "length"), [(32, 100, None), (1024, 512, 512)])
def test_a_task_shortens_a_models_own_length_and_never_lengthens_it(own, limit, length):
    conventions = Conventions(mask_id=0, defaults={"gen_length": own})
    found = settings_for(*asking({"max_gen_toks": limit}), Settings(), conventions)
    assert found == Settings(gen_length=length)


def test_a_greedy_task_keeps_the_config_s_temperature_and_repeats_differ():
    greedy, sampled = {"do_sample": False, "temperature": 0}, {"do_sample": True, "temperature": 2}
    configured = tiny_lm(temperature=2).generate_until(asking(greedy, greedy))
    assert configured[0] != configured[1]
    assert tiny_lm().generate_until(asking(sampled, sampled)) == configured


def test_likelihoods_and_a_prompt_that_is_too_long():
    model = tiny_lm()
    pairs = [("w1", " w2"), ("", "w2"), ("w1", ""), ("w1 " * 5000, "w2")]
    instances = [Instance("loglikelihood", {}, pair, 0) for pair in pairs]
    *found, empty = (value for value, _ in model.loglikelihood(instances[:3]))
    assert all(-50 < value < 0 for value in found) and empty == 0
    with pytest.raises(InputError, match="failed: the prompt is too long"):
        model.loglikelihood(instances)
    with pytest.raises(InputError, match="rolling likelihood"):
        model.loglikelihood_rolling([])


def test_with_no_sampler_named_it_runs_the_default_preset():
    found, wanted = (SlowFastLM(config=name).get_model_info() for name in (None, "default"))
    assert found["settings"] == wanted["settings"]


def test_a_reply_can_be_begun_for_the_model():
    chat = [{"role": "user", "content": "How many?"}, {"role": "assistant", "content": "Mia has"}]
    text = SlowFastLM().apply_chat_template(chat, add_generation_prompt=False)
    assert text == "Question: How many?\nAnswer: Mia has"


def test_the_response_cache_serves_one_model_and_its_settings_alone(tmp_path):
    path, first = str(tmp_path / "cache.db"), tiny_lm()
    CachingLM(first, path)
    answers = first.generate_until(asking({}))  # Past the wrapper, as when a kill comes first.
    first.cache_hook.dbdict.close()
    again = tiny_lm()
    again.generate_until = None
    assert CachingLM(again, path).generate_until(asking({})) == answers
    with pytest.raises(InputError, match="other settings"):
        CachingLM(tiny_lm(gen_length=8), path)


def test_a_failed_request_fails_the_run_even_if_an_old_cache_holds_a_blank_for_it(tmp_path):
    too_long = [Instance("generate_until", {}, ("w1 " * 5000, {}), 0)]
    CachingLM(old := tiny_lm(), path := str(tmp_path / "cache.db"))
    old.cache_hook.add_partial("generate_until", too_long[0].args, "")
    old.cache_hook.dbdict["slowfast problems"] = {"errors": 1, "empty_answers": 0}
    old.cache_hook.dbdict.close()
    for model in (tiny_lm(), tiny_lm()):
        with pytest.raises(InputError, match="failed: the prompt is too long"):
            CachingLM(model, path).generate_until(too_long)
        model.cache_hook.dbdict.close()
