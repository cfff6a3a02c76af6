import pytest

from labctl.core.errors import InputError
from labctl.spec.variants import variants_of
from labctl.studies.bench import Bench


def bench(**options):
    site = {} if "url" in options else {"gpu": "local"}
    return Bench.parse({"model": "org/m", "rate": "1"} | site | options)


def test_variants_come_in_the_order_given_and_are_named_for_what_differs():
    variants = variants_of(bench(vary=["quantization=q8_0,q4_0", "max-num-seqs=4,null"], set="threads=1"))
    assert [(each.name, each.spec.set) for each in variants] == [
        ("q8_0 max_num_seqs=4", {"threads": 1, "quantization": "q8_0", "max_num_seqs": 4}),
        ("q8_0 max_num_seqs=default", {"threads": 1, "quantization": "q8_0"}),
        ("q4_0 max_num_seqs=4", {"threads": 1, "quantization": "q4_0", "max_num_seqs": 4}),
        ("q4_0 max_num_seqs=default", {"threads": 1, "quantization": "q4_0"}),
    ]


def test_models_gpus_and_engines_multiply_and_one_tool_measures_them_all():
    spec = bench(model=["a/x", "a/y"], gpu="l4,t4", engine="vllm,triton")
    variants = variants_of(spec)
    assert [each.name for each in variants[:3]] == ["x l4 vllm", "x l4 triton", "x t4 vllm"]
    assert (len(variants), variants[1].spec.engine, spec.load_tool) == (8, "triton", "builtin")


def test_a_named_endpoint_stands_where_a_gpu_does_and_survives_storage():
    spec = bench(url=["Old=h:1", "new=http://h:2/v1?key=abc"], price="new=1.8")
    old, new = (each.spec for each in variants_of(spec))
    assert (old.site, old.url, old.price, new.price) == ("old", "http://h:1", {}, {"new": 1.8})
    assert "abc" not in str([spec.public(), new.public()])
    assert Bench.restore(old.public()) == old
    assert Bench.restore(spec.as_file()) == spec


@pytest.mark.parametrize("url", ["http://h/v1?a=b", "h?a=b", "h:80/v1?a=b,c"])
def test_a_plain_url_may_have_an_equals_sign(url):
    (only,) = variants_of(bench(url=(url,)))
    assert (only.name, only.spec.url.removeprefix("http://")) == ("url", url.removeprefix("http://"))


def test_each_workload_sends_other_prompts_to_a_running_server():
    variants = variants_of(bench(url=["a=h:1", "b=h:2"], vary="output_tokens=8,16", seed=5))
    assert [(each.spec.output_tokens, each.spec.seed) for each in variants] == [(8, 5), (16, 6)] * 2


def test_json_values_and_secrets_are_named_by_their_place():
    vary = ['speculative_config={"method":"ngram","num_speculative_tokens":3},null']
    assert [each.name for each in variants_of(bench(gpu="l4", vary=vary))] == [
        "speculative_config=#1",
        "speculative_config=default",
    ]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"vary": "max_num_seq=1,2"}, "did you mean max_num_seqs"),
        ({"vary": "max_num_seqs=1,two"}, "--vary max_num_seqs=two"),
        ({"engine": "llamacpp,vllm", "vary": "kv_cache_dtype=f16,fp9"}, "--vary kv_cache_dtype=fp9"),
        ({"vary": "max_num_seqs=1,1"}, "same value twice"),
        ({"vary": "max_num_seqs="}, "no values"),
        ({"vary": "max_num_seqs=1,2", "set": "max-num-seqs=3"}, "keep one"),
        ({"vary": "input_tokens=8,0"}, "--vary input_tokens"),
        ({"vary": "input_tokens=8,9", "prompts": "p.txt"}, "does not apply with --prompts"),
        ({"vary": [f"{key}={','.join(map(str, range(1, 99)))}" for key in "abcdef"]}, "the limit is 100"),
        ({"engine": "llamacpp,vlm"}, "'vlm' is not one of"),
        ({"url": "h:1", "vary": "max_num_seqs=1,2"}, "does not apply with --url"),
        ({"url": ["h:1", "b=h:2"]}, "as NAME=URL"),
        ({"url": ["a=h:1", "a=h:2"]}, "more than once"),
        ({"url": ["a=h:1", "b=h:2"], "price": "c=1"}, "--price names c"),
        ({"url": ["a=h:1", "b=h:2"], "metrics_url": "h:3"}, "one server's page"),
    ],
)
def test_a_wrong_matrix_is_refused_at_once(options, message):
    with pytest.raises(InputError, match=message):
        bench(**options)
