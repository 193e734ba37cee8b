"""minijinja against Jinja: each construct that is translated, and what happens when they part."""

import itertools

import pytest

from tests.model.test_fast_chat import chat_tokenizer, comparable
from tests.model.test_text import each_family
from tokloom.chat import rendering
from tokloom.chat.budget import TemplateOverBudget
from tokloom.chat.chat import ChatTokenizer, Mode
from tokloom.chat.rendering import Renderer, mark_of
from tokloom.chat.translation import MARK
from tokloom.core.errors import RecordError
from tokloom.core.settings import TokeniseSettings
from tokloom.store.record import RecordSequence, Turn
from tokloom.tokenizer.engines import AWKWARD, Disagreement
from tokloom.tokenizer.resolve import resolve

TEXTS = [*AWKWARD, "\x1c\x1f a b \x1d\x1e", "ǆß ΑΣ", "a{{ b }}{% c %}"]
ON_TEXT = """
x|trim; x.strip(); x.lstrip(); x.rstrip(); x.strip(' a\\n'); x|upper; x|lower; x|capitalize; x.upper()
x|length; x.split(' ')[-1]; x.split('a')|length; x.replace(' ', '\\t'); x|replace('', '-'); x[1:]; x[-2:]
x[::-1]; x[0]; x[-1]; x.startswith((' ', 'a')); x.endswith(' '); 'a' in x; x not in ['', ' ']; x > 'b'
x ~ 1 ~ true ~ none; x + '😀"\\\\'; x|default('d', true); x or 'o'; x and 'a'; not x; 'y' if x
x|list|join('-'); x|string; (0 - x|length) % 2
"""
TESTS = ["defined", "undefined", "none", "string", "mapping", "iterable", "sequence", "true", "false"]
STATEMENTS = [
    "{% for n in range(3) %}{{ y }}{% set y = n %}{{ y }}{% endfor %}{{ y is defined }}",
    "{% set y = 1 %}{% for n in [1, 2] if n > 1 %}{% set y = y + n %}{{ y }}{{ loop.index }}{% endfor %}{{ "
    "y }}",
    "{% set s = namespace(a='') %}{% for n in 'ab' %}{% set s.a = s.a + n %}{% endfor %}{{ s.a }}",
    "{% macro m(a, b='d') %}{{ a }}{{ b }} {% endmacro %}{{ m(1) + m('x', b=2)|trim }}",
    "{% for n in range(5) %}{% if n == 1 %}{% continue %}{% elif n == 3 %}{% break %}{% endif %}{{ n }}{% "
    "endfor %}",
    "  {%- generation %} a\n  {% set y = 1 %}\n{% endgeneration -%}\n {{ y }}{# c #}\n",
    "{% for m in messages|selectattr('role', 'equalto', 'user') %}{{ m.get('name', 'n') }}{% endfor %}",
]


def both(source, **variables):
    renderer, plain = Renderer(source, variables), {"role": "user", "content": "Q"}
    fast = renderer.render_fast([plain | {MARK: mark_of(0)}], False, {}, None)
    try:
        return fast, renderer.render([rendering.Message(0, plain)], None, False, {})
    except RecordError:
        return fast, None


@pytest.mark.parametrize("expression", ON_TEXT.strip().replace("\n", "; ").split("; "))
def test_an_expression_means_the_same_on_awkward_texts(expression):
    for text in TEXTS:
        fast, slow = both(f"{{{{ {expression} }}}}", x=text)
        assert fast is not None and fast == slow, text


def test_a_test_means_the_same_on_every_kind_of_value():
    values = [{}, *({"x": value} for value in (None, True, False, 0, 1, "", "a", [], [1], {}, {"a": 1}))]
    for test, given in itertools.product(TESTS, values):
        fast, slow = both(f"{{{{ x is {test} }}}}", **given)
        assert fast is not None and fast == slow, (test, given)


@pytest.mark.parametrize("source", STATEMENTS)
def test_a_statement_means_the_same(source):
    fast, slow = both(source)
    assert fast is not None and fast == slow


@pytest.mark.parametrize(
    "expression",
    [
        "messages|tojson",
        "messages.pop()",
        "messages[0].clear()",
        "messages[0]['clear']()",
        "messages.__class__",
        "'a' * 3",
        "'a'|safe + '<'",
        "'{}'.format(1)",
    ],
)
def test_what_is_not_translated_is_left_to_jinja_only_where_it_is_reached(expression):
    source = f"a{{% if x %}}{{{{ {expression} }}}}{{% endif %}}"
    assert both(source, x=True)[0] is None
    assert both(source, x=False)[0].text == "a"


@pytest.mark.parametrize(
    "body",
    [
        "{% for a in range(9999) %}{% for b in range(9999) %}{% endfor %}{% endfor %}",
        "{% set s = namespace(a='a') %}{% for n in range(60) %}{% set s.a = s.a + s.a %}{% endfor %}",
        "{% macro m(a) %}{{ m(a ~ a) }}{% endmacro %}{{ m('a') }}",
    ],
)
def test_a_template_without_end_meets_jinjas_budget(body):
    assert Renderer(body, {}).render_fast([], False, {}, None) is None
    with pytest.raises(TemplateOverBudget):
        both(body)


def exchanges(count):
    return [
        RecordSequence((Turn("user", ("Well?",)), Turn("assistant", ("Yes" + "s" * at,))))
        for at in range(count)
    ]


@each_family
def test_minijinja_renders_each_familys_plain_conversations(models, name, monkeypatch):
    chat, fast, render = chat_tokenizer(models / name), [], Renderer.render_fast
    monkeypatch.setattr(Renderer, "render_fast", lambda *given: fast.append(render(*given)) or fast[-1])
    chat.encode_all(exchanges(3), Mode(fast=True))
    # R1's generation prompt opens a thought that its template then drops, so each answer is rendered apart.
    assert (len(fast) >= 3) == (name != "deepseek_r1") and None not in fast


@pytest.mark.parametrize("word", ["ß", "Yes"], ids=["on a probe", "on the data"])
def test_a_difference_is_caught(qwen_files, monkeypatch, word):
    def faulty(*given, real=rendering.translated):
        render = real(*given)
        return lambda variables: render(variables).replace(word, f"{word}!")

    monkeypatch.setattr(rendering, "translated", faulty)
    chat, batch = ChatTokenizer(resolve(TokeniseSettings(tokenizer=str(qwen_files)))), exchanges(128)
    if word == "Yes":
        with pytest.raises(Disagreement, match="minijinja"):
            chat.encode_all(batch, Mode(fast=True))
    else:
        batch = [RecordSequence((Turn("user", ("ß",)), Turn("assistant", ("ß",))))]
        fast, slow = (chat.encode_all(batch, Mode(fast=is_fast))[0] for is_fast in (True, False))
        assert list(map(comparable, fast)) == list(map(comparable, slow))
