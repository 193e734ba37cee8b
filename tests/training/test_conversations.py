"""Labels, cutting and odd templates."""

import json

import pytest
from transformers import AutoTokenizer

from tests.runs import GPT2, SMOLVLM, read_jsonl
from tests.training.support import ONE_TILE, built, chat, supervised_texts
from tokloom import UserError

END = "<|im_end|>"
TALK = chat("One?", "First answer.", "Two?", "Second answer.", "Three?", "Third answer.")
CALL = {"name": "add", "arguments": {"a": 1}}
CALLING = [
    {"role": "user", "content": "Sum?"},
    {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": CALL}]},
    {"role": "tool", "content": "2"},
    {"role": "assistant", "content": "Two."},
]


def template(body):
    return (
        "{% for m in messages %}<|im_start|>{{ m.role + '\\n' }}" + body + "<|im_end|>{{ '\\n' }}{% endfor %}"
        "{{ '<|im_start|>assistant\\n' if add_generation_prompt }}"
    )


def under(folder, source, rows, **keys):
    (folder / "own.jinja").write_text(source)
    return built(folder, rows, tokenise__chat_template=folder / "own.jinja", **keys)


def reasons(folder):
    return {row["index"]: row["reason"] for row in read_jsonl(folder / "out/pack/dropped.jsonl")}


@pytest.mark.parametrize("train_on", ["assistant", "last", "all"])
def test_train_on_chooses_the_labels(tmp_path, smollm2_words, train_on):
    (example,) = built(tmp_path, [TALK], tokenise__train_on=train_on)
    answers = [turn["content"] + END for turn in TALK["messages"][1::2]]
    whole = smollm2_words.apply_chat_template(TALK["messages"], tokenize=False).removeprefix("<|im_start|>")
    assert (
        supervised_texts(example, smollm2_words)
        == {"assistant": answers, "last": answers[-1:], "all": [whole]}[train_on]
    )


def test_an_answer_that_the_prompt_quotes_is_supervised_only_as_the_answer(tmp_path, smollm2_words):
    (example,) = built(tmp_path, [chat("assistant\nYes. Say Yes.", "Yes.", "Yes.")])
    assert supervised_texts(example, smollm2_words) == ["Yes." + END]
    assert smollm2_words.decode(example.input_ids[: example.labels.argmax()]).count("Yes.") == 2


@pytest.mark.parametrize(
    ("body", "messages", "answers"),
    [
        ("{{ m.content | trim }}", chat(" A ", "\n B \n", "C", " D")["messages"], ["B", "D"]),
        ("{{ m.content | upper }}", chat("a", "b")["messages"], ["B"]),
        (
            "{% generation %}{{ m.content if loop.last else m.content.split('</think>')[-1] }}"
            "{% endgeneration %}",
            chat("A", "B", "C", "<think>y</think>D")["messages"],
            ["B", "<think>y</think>D"],
        ),
        (
            "{{ '<think></think>' if loop.last and m.role == 'assistant' and '<think>' not in m.content }}"
            "{{ m.content if loop.last else m.content.split('</think>')[-1] }}"
            "{% for call in m.tool_calls %}{{ call.function | tojson }}{% endfor %}",
            [*CALLING, *chat("C", "<think>y</think>D")["messages"]],
            [json.dumps(CALL), "Two.", "<think>y</think>D"],
        ),
        (
            "{{ loop.previtem.tool_calls[0].function.name + ' says ' if m.role == 'tool' }}{{ m.content }}"
            "{% for call in m.tool_calls %}{{ call.function | tojson }}{% endfor %}",
            CALLING,
            [json.dumps(CALL), "Two."],
        ),
    ],
    ids=["trims", "rewrites", "marks its answers", "reasons and calls", "names the call in its result"],
)
def test_answers_are_found_as_the_template_writes_them(tmp_path, smollm2_words, body, messages, answers):
    (example,) = under(tmp_path, template(body), [{"messages": messages}], tokenise__allow_dropped=True)
    official = smollm2_words.apply_chat_template(messages, chat_template=template(body))
    assert example.input_ids.tolist() == official["input_ids"]
    assert supervised_texts(example, smollm2_words) == [answer + END for answer in answers]


def test_the_plain_template_serves_a_tokenizer_without_one(tmp_path):
    dataset = built(tmp_path, [{"messages": CALLING, "tools": [{"name": "add"}]}], tokenise__tokenizer=GPT2)
    call, words = (
        f"<tool_call>\n{json.dumps(CALL)}\n</tool_call><|endoftext|>",
        AutoTokenizer.from_pretrained(GPT2),
    )
    text = (
        f'System: <tools>\n{{"name": "add"}}\n</tools>\nUser: Sum?\nAssistant: {call}\n'
        "Tool: 2\nAssistant: Two.<|endoftext|>\n"
    )
    assert dataset[0].input_ids.tolist() == words.encode(text)
    assert supervised_texts(dataset[0], words) == [f" {call}", " Two.<|endoftext|>"]
    prompt = dataset.tokenizer().apply_chat_template(CALLING[:1], add_generation_prompt=True, tokenize=False)
    assert prompt == "User: Sum?\nAssistant:"


def test_a_template_without_the_tool_role_still_gets_the_result(tmp_path, smollm2_words):
    (example,) = under(tmp_path, template("{{ m.content if m.role != 'tool' }}"), [{"messages": CALLING}])
    assert "user\n<tool_response>\n2\n</tool_response>" in smollm2_words.decode(example.input_ids)


def test_a_cut_keeps_whole_exchanges_else_the_start_of_the_first_answer(tmp_path, smollm2_words):
    one, two, three = (
        smollm2_words.apply_chat_template(TALK["messages"][:n])["input_ids"] for n in (2, 4, 6)
    )
    limits = {
        len(three): three,
        len(three) - 1: two,
        len(two): two,
        len(two) - 1: one,
        len(one) - 3: one[:-3],
    }
    for limit, ids in limits.items():
        (example,) = built(tmp_path, [TALK], text_max_len=limit)
        assert (example.input_ids.tolist(), example.cut) == (ids, len(three) - len(ids))
    assert supervised_texts(example, smollm2_words) == ["First answer"]


def test_a_cut_does_not_part_a_call_from_its_result(tmp_path, smollm2_words):
    rows = [{"messages": [*chat("Hi", "Hello.")["messages"], *CALLING]}]
    (whole,) = built(tmp_path, rows)
    (example,) = built(tmp_path, rows, text_max_len=len(whole.input_ids) - 1)
    assert supervised_texts(example, smollm2_words) == ["Hello." + END]


def test_images_after_the_cut_go_with_their_turns(tmp_path):
    first = ("<image>What?", "A thing.")
    rows = [
        chat(*first, "And <image> this?", "Another.", images=["0.png", "1.png"]),
        chat(*first, images=["0.png"]),
    ]
    cut, short = built(tmp_path, rows, tokenise__tokenizer=SMOLVLM, text_max_len=20, **ONE_TILE)
    assert cut.cut > short.cut == 0
    assert (cut.input_ids.tolist(), cut.images) == (short.input_ids.tolist(), short.images)
    assert [image.place for image in cut.images] == ["0.png"]


@pytest.mark.parametrize("name", [SMOLVLM, "google-bert/bert-base-uncased", "google-t5/t5-small"])
def test_a_special_tokens_string_stays_text(tmp_path, name):
    words = AutoTokenizer.from_pretrained(name)
    # A missing image's marker is the source's concern.
    strings = [token for token in words.all_special_tokens[:8] if token != "<image>"]
    said, end = "a " + " b ".join(strings), words.eos_token or words.sep_token
    halves = [{"type": "text", "text": half} for half in (end[:2], end[2:])]
    rows = [chat("a", "b"), chat(said, said), chat(halves, "b")]
    plain, whole, in_parts = built(
        tmp_path, rows, tokenise__tokenizer=name, source={"path": "rows.jsonl", "formatted": False}
    )
    special = set(words.added_tokens_decoder) - {words.unk_token_id}

    def markup(ids):
        return [token for token in ids.tolist() if token in special]

    assert markup(plain.input_ids) == markup(whole.input_ids) == markup(in_parts.input_ids) != []
    assert markup(plain.labels) == markup(whole.labels) != []
    if "t5" not in name:  # whose own tokenizer cannot read these as text
        answer = words.encode(f" {said}", add_special_tokens=False, split_special_tokens=True)
        assert whole.labels[whole.labels != -100][:-1].tolist() == answer


def test_an_example_with_nothing_to_learn_is_dropped_and_counted(tmp_path):
    rows = [
        chat("Q", "A"),
        chat("Only a question"),
        chat("word " * 99, "A"),
        chat("Q", " "),
        chat("\ufdec", "A"),
    ]
    dataset = built(tmp_path, rows, text_max_len=60, sample={"max_rejected": 0.6, "unsupported": "drop"})
    assert [example.origin.index for example in dataset] == [0]
    assert reasons(tmp_path) == {
        1: "nothing to learn: no answer",
        2: "nothing to learn: text_max_len ends before the first answer",
        3: "nothing to learn: no answer",
        4: "holds a noncharacter that tokloom reserves: U+FDEC",
    }
    assert [reason.count for reason in dataset.pack.meta.dropped] == [3, 1]
    with pytest.raises(UserError, match=r"3 of 5 records are bad.*sample\.max_rejected"):
        built(tmp_path, rows, text_max_len=60, sample__unsupported="drop")


def test_a_template_that_raises_drops_the_record_and_a_broken_one_is_refused(tmp_path):
    picky = template("{{ raise_exception('too rude') if 'rude' in m.content else m.content }}")
    rows = [chat("Q", "A"), chat("rude", "A")]
    with pytest.raises(UserError, match=r"rows.jsonl:2: .* too rude"):
        under(tmp_path, picky, rows, sample__max_rejected=1)
    assert len(under(tmp_path, picky, rows, sample__unsupported="drop")) == 1
    assert reasons(tmp_path) == {1: "the chat template refused it: too rude"}
    with pytest.raises(UserError, match=r"tokenise\.chat_template: line 1"):
        under(tmp_path, "{% for %}", [chat("Q", "A")])


def flagged(*flags):
    """TALK with these keys on its answers."""
    messages = [dict(turn) for turn in TALK["messages"]]
    for turn, flag in zip(messages[1::2], flags, strict=False):
        turn.update(flag)
    return {"messages": messages}


def test_turn_flags_and_prompts_decide_the_labels_and_leave_the_ids(tmp_path, smollm2_words):
    offs = [{"weight": 0}, {"loss": False}, {"train": False}, {"weight": "0.0"}, {"masked": True}]
    rows = [flagged(off, {"weight": 1}) for off in offs]
    rows.append({"prompt": TALK["messages"][:3], "completion": TALK["messages"][3:]})
    ids = smollm2_words.apply_chat_template(TALK["messages"], return_dict=False)
    examples = built(tmp_path, [*rows, flagged(*offs)], sample__max_rejected=1)
    assert len(examples) == len(rows)
    for example in examples:
        assert example.input_ids.tolist() == ids
        assert supervised_texts(example, smollm2_words) == ["Second answer." + END, "Third answer." + END]
    assert reasons(tmp_path) == {len(rows): "nothing to learn: no answer is marked as supervised"}


@pytest.mark.parametrize("train_on", ["last", "all"])
def test_a_flag_holds_under_every_train_on(tmp_path, smollm2_words, train_on):
    (example,) = built(tmp_path, [flagged({}, {}, {"weight": 0})], tokenise__train_on=train_on)
    whole = smollm2_words.apply_chat_template(TALK["messages"], tokenize=False).removeprefix("<|im_start|>")
    expected = {"last": ["Second answer." + END], "all": whole.split("Third answer." + END)}
    assert supervised_texts(example, smollm2_words) == expected[train_on]


def test_a_users_turn_is_supervised_where_its_flag_says_so(tmp_path, smollm2_words):
    row = chat("Tell me.", "No.")
    row["messages"][0]["train"] = True
    assert supervised_texts(built(tmp_path, [row])[0], smollm2_words) == ["Tell me." + END, "No." + END]


@pytest.mark.parametrize(
    ("body", "answer"),
    [
        ("{{ m.content }}", "<think>\nHm.\n</think>\n\nA"),
        ("{{ '[' + m.reasoning_content + ']' if m.reasoning_content }}{{ m.content }}", "[Hm.]A"),
        ("{{ '(' + m.thinking + ')' if m.thinking }}{{ m.content }}", "(Hm.)A"),
    ],
)
def test_reasoning_is_supervised_in_the_templates_own_form(tmp_path, smollm2_words, body, answer):
    row = chat("Q", "A")
    row["messages"][1]["reasoning_content"] = "Hm."
    assert supervised_texts(under(tmp_path, template(body), [row])[0], smollm2_words) == [answer + END]


def test_a_template_gets_the_ids_of_calls_and_results(tmp_path, smollm2_words):
    messages = json.loads(json.dumps(CALLING))
    messages[1]["tool_calls"][0]["id"] = messages[2]["tool_call_id"] = "call_7"
    source = template(
        "{{ m.tool_call_id }}{{ m.content }}"
        "{% for c in m.tool_calls %}{{ c.id }} {{ c.function | tojson }}{% endfor %}"
    )
    (example,) = under(tmp_path, source, [{"messages": messages}])
    assert example.input_ids.tolist() == smollm2_words.apply_chat_template(
        messages, chat_template=source, return_dict=False
    )
