"""Small templates that branch as those of Llama 3, Qwen 2.5 and Qwen 3 do, and a conversation with tools."""

from tests.models.checkpoints import byte_level_tokenizer, edit_json, sentencepiece_tokenizer, write_json

# Writes BOS, trims, takes any role, asks whether "tool_calls" is there, and writes a tool's answer as JSON.
LLAMA_3 = """
{{- bos_token }}
{%- macro turn(role, body) %}[{{ role }}]{{ body }}{{ eos_token }}{% endmacro %}
{%- if tools is not none %}{{ turn("system", tools | tojson(indent=1)) }}{% endif %}
{%- for m in messages %}
  {%- if "tool_calls" in m %}
    {%- if m.tool_calls | length != 1 %}{{ raise_exception("one call at a time") }}{% endif %}
    {%- set call = m.tool_calls[0].function %}
    {{- turn("assistant", call.name + (call.arguments | tojson)) }}
  {%- elif m.role in ["tool", "ipython"] %}{{ turn("ipython", m.content | tojson) }}
  {%- else %}{{ turn(m.role, m["content"] | trim) }}
  {%- endif %}
{%- endfor %}
{%- if add_generation_prompt %}[assistant]{% endif %}"""

# Knows four roles and passes over any other, and adds to the content as text.
QWEN_2_5 = """
{%- if tools %}{{ "<|im_start|>tools\\n" + (tools | tojson) + "<|im_end|>" }}{% endif %}
{%- for m in messages if m.role in ("system", "user", "assistant", "tool") %}
  {{- "<|im_start|>" + m.role + "\\n" + m.content }}
  {%- for call in m.tool_calls or [] %}
    {%- set call = call.function or call %}<call>{{ call.name }}{{ call.arguments | tojson }}</call>
  {%- endfor %}<|im_end|>
{%- endfor %}
{%- if add_generation_prompt %}{{ "<|im_start|>assistant\\n" }}{% endif %}"""

# Also reads content that is not text as empty, shows only the last thought, and can turn thinking off.
QWEN_3 = """
{%- if tools %}{{ "<|im_start|>tools\\n" + (tools | tojson) + "<|im_end|>" }}{% endif %}
{%- for m in messages if m.role in ("system", "user", "assistant", "tool") %}
  {%- set body = m.content if m.content is string else "" %}
  {{- "<|im_start|>" + m.role + "\\n" }}
  {%- if loop.last and m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}
  {{- body.split("</think>")[-1] if m.role == "assistant" else body }}
  {%- for call in m.tool_calls or [] %}
    {%- set given = call.function.arguments -%}
    <call>{{ call.function.name }}{{ given if given is string else given | tojson }}</call>
  {%- endfor %}<|im_end|>
{%- endfor %}
{%- if add_generation_prompt %}
  {{- "<|im_start|>assistant\\n" + ("<think></think>" if enable_thinking is false else "") }}
{%- endif %}"""

# Takes content as text or as parts.
WITH_PARTS = """
{%- for m in messages %}[{{ m.role }}]
  {%- if m.content is string %}{{ m.content }}
  {%- else %}{% for part in m.content %}{{ part.text }}{% endfor %}
  {%- endif %}
  {%- for call in m.tool_calls or [] %}{{ call.function | tojson }}{% endfor %}
{%- endfor %}
{{- tools | tojson if tools }}{{ "[assistant]" if add_generation_prompt }}"""

TEMPLATES = {"llama-3": LLAMA_3, "qwen-2.5": QWEN_2_5, "qwen-3": QWEN_3, "with-parts": WITH_PARTS}
TOOLS = [{"type": "function", "function": {"name": "sky", "parameters": {"type": "object"}}}]


def said(role, content, **fields):
    return {"role": role, "content": content, **fields}


def parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


def calling(arguments):
    call = {"id": "call_1", "type": "function", "function": {"name": "sky", "arguments": arguments}}
    return said("assistant", None, tool_calls=[call])


def openai_conversation():
    """As a client of OpenAI's API sends it."""
    return [
        said("developer", "Be brief."),
        said("user", parts("Rain?", "In Zürich.")),
        calling('{"city":"Z\\u00fcrich"}'),
        said("tool", parts("No", "wind"), tool_call_id="call_1"),
        said("assistant", "Dry.", tool_calls=None, refusal=None),
        said("user", "Thanks"),
    ]


def write_tokenizer(folder, template, **settings):
    """Llama's template gets a tokenizer that adds BOS, and the others one with `<think>` tokens."""
    is_llama = template == LLAMA_3
    write_json(folder / "tokenizer.json", sentencepiece_tokenizer() if is_llama else byte_level_tokenizer())
    named = {"bos_token": "<s>", "eos_token": "</s>"} if is_llama else {"eos_token": "<|im_end|>"}
    write_json(folder / "tokenizer_config.json", {"tokenizer_class": "PreTrainedTokenizerFast", **named})
    edit_json(folder / "tokenizer_config.json", chat_template=template, **settings)
    return folder
