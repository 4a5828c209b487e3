"""The tokenizer, and chat templates in their sandbox."""

import json

import pytest

from jaxaclnn import models

pytestmark = pytest.mark.extended

TEMPLATE = """{{ bos_token }}
{%- for message in messages %}
    {% if message.role == "system" %}{{ raise_exception("no system turns") }}{% endif %}
 {{ message | tojson }}
{% endfor %}
{% if add_generation_prompt %}{{ opening }}{% endif %}
"""
MESSAGES = [{"role": "user", "content": "<café>"}]
TEXT = '<s> {"role": "user", "content": "<café>"}\nthe'


def test_text_is_taken_as_it_is(folder):
    tokenizer = models.load_tokenizer(folder)
    assert tokenizer.encode("the cat sat on a café") == [2, 3, 4, 5, 6, 9]
    assert tokenizer.encode("cat", add_special_tokens=True) == [1, 3, 1]
    assert tokenizer.decode([2, 9]) == "the café"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_template_in_its_own_file_comes_first(folder, encoding, newline):
    settings = {"bos_token": {"content": "<s>"}, "chat_template": "older"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings), encoding)
    (folder / "chat_template.jinja").write_text(TEMPLATE, encoding, newline=newline)
    assert models.load_tokenizer(folder).chat(MESSAGES, opening="the") == TEXT


@pytest.mark.parametrize(
    "stored",
    [TEMPLATE, [{"name": "rag", "template": ""}, {"name": "default", "template": TEMPLATE}]],
)
def test_a_template_among_the_settings(folder, stored):
    settings = {"bos_token": "<s>", "chat_template": stored}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    tokenizer = models.load_tokenizer(folder)
    assert tokenizer.chat(MESSAGES, opening="the") == TEXT
    with pytest.raises(models.ModelError, match="no system turns"):
        tokenizer.chat([{"role": "system", "content": ""}])


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        (None, "has no chat template"),
        (b"{{ messages.__class__.__mro__ }}", "unsafe"),
        (b"{{ messages.clear() }}", "unsafe"),
        (b"{% for %}", "template fails"),
        ("café".encode("latin-1"), "utf-8"),
    ],
)
def test_a_template_that_cannot_run(folder, template, cause):
    if template:
        (folder / "chat_template.jinja").write_bytes(template)
    with pytest.raises(models.ModelError, match=cause):
        models.load_tokenizer(folder).chat(MESSAGES)
