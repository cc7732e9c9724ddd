"""Chat templates in the styles of four model families, each with a plain statement of its output.

A statement yields the text in stretches, each with the number of the message that it teaches.
"""

import json

LLAMA = """{{ bos_token }}
{%- if tools %}{{ '<|start_header_id|>system<|end_header_id|>\n\n' + tools|tojson + '<|eot_id|>' }}
{%- endif %}
{%- for m in messages %}
{{- '<|start_header_id|>' + m.role|replace('tool', 'ipython') + '<|end_header_id|>\n\n' }}
{%- if m.tool_calls %}{{ '<|python_tag|>' + m.tool_calls[0].function|tojson + '<|eom_id|>' }}
{%- elif m.role == 'tool' %}{{ m.content|tojson + '<|eot_id|>' }}
{%- else %}{{ m.content|trim + '<|eot_id|>' }}{% endif %}
{%- endfor %}
{%- if add_generation_prompt %}
{{- '<|start_header_id|>assistant<|end_header_id|>\n\n' }}{% endif %}"""


def llama(messages, tools):
    yield "<s>", None
    if tools:
        yield f"<|start_header_id|>system<|end_header_id|>\n\n{json.dumps(tools)}<|eot_id|>", None
    for number, message in enumerate(messages):
        role, content = message["role"], message.get("content") or ""
        yield f"<|start_header_id|>{role.replace('tool', 'ipython')}<|end_header_id|>\n\n", None
        if calls := message.get("tool_calls"):
            yield f"<|python_tag|>{json.dumps(calls[0]['function'])}<|eom_id|>", number
        else:
            yield (
                (json.dumps(content) if role == "tool" else content.strip()) + "<|eot_id|>",
                number,
            )


QWEN = """{%- set asked = namespace(last=0) %}
{%- for m in messages if m.role == 'user' %}{% set asked.last = asked.last + 1 %}{% endfor %}
{%- set seen = namespace(users=0) %}
{%- if tools %}{{ '<|im_start|>system\n' + tools|tojson + '<|im_end|>\n' }}{% endif %}
{%- for m in messages %}
{%- if m.role == 'user' %}{% set seen.users = seen.users + 1 %}{% endif %}
{%- if m.role == 'assistant' %}{{ '<|im_start|>assistant\n' }}
{%- set thought, _, said = (m.content or '').rpartition('</think>') %}
{%- if seen.users == asked.last and (thought or loop.last) %}
{{- '<think>\n' + thought|replace('<think>', '')|trim + '\n</think>\n\n' }}{% endif %}
{{- said.lstrip('\n') }}
{%- for call in m.tool_calls or [] %}{{ '<tool_call>' + call.function|tojson + '</tool_call>' }}
{%- endfor %}
{%- elif m.role == 'tool' %}
{{- '<|im_start|>user\n<tool_response>' + m.content + '</tool_response>' }}
{%- else %}{{ '<|im_start|>' + m.role + '\n' + m.content }}{% endif %}
{{- '<|im_end|>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"""


def qwen(messages, tools):
    """Thoughts before the last question are dropped, and the last answer always has one."""
    if tools:
        yield f"<|im_start|>system\n{json.dumps(tools)}<|im_end|>\n", None
    last_question = max(n for n, message in enumerate(messages) if message["role"] == "user")
    for number, message in enumerate(messages):
        role, content = message["role"], message.get("content") or ""
        if role == "tool":
            role, content = "user", f"<tool_response>{content}</tool_response>"
        elif role == "assistant":
            thought, _, content = content.removeprefix("<think>").rpartition("</think>")
            content = content.lstrip("\n")
            if number > last_question and (thought or number == len(messages) - 1):
                content = f"<think>\n{thought.strip()}\n</think>\n\n{content}"
            for call in message.get("tool_calls", []):
                content += f"<tool_call>{json.dumps(call['function'])}</tool_call>"
        yield f"<|im_start|>{role}\n", None
        yield f"{content}<|im_end|>\n", number


GEMMA = """{{ bos_token }}
{%- for m in messages if m.role != 'system' %}
{%- if (m.role == 'user') != loop.index is odd %}{{ raise_exception('Roles must alternate') }}
{%- endif %}
{{- '<start_of_turn>' + ('user' if m.role == 'user' else 'model') + '\n' }}
{%- if loop.first and messages[0].role == 'system' %}{{ messages[0].content + '\n\n' }}{% endif %}
{{- m.content|trim + '<end_of_turn>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<start_of_turn>model\n' }}{% endif %}"""


def gemma(messages, tools):
    """The system's words join the first question."""
    yield "<s>", None
    system = ""
    for number, message in enumerate(messages):
        if message["role"] == "system":
            system = message["content"] + "\n\n"
        else:
            yield f"<start_of_turn>{message['role'].replace('assistant', 'model')}\n{system}", None
            yield message["content"].strip() + "<end_of_turn>\n", number
            system = ""


MISTRAL = """{{ bos_token }}
{%- set questions = messages|selectattr('role', 'eq', 'user')|list %}
{%- for m in messages if m.role != 'system' %}
{%- if m.role == 'user' %}
{%- if tools and m is sameas questions[-1] %}{{ '[TOOLS] ' + tools|tojson + '[/TOOLS]' }}{% endif %}
{{- '[INST] ' }}
{%- if loop.last and messages[0].role == 'system' %}{{ messages[0].content + '\n\n' }}{% endif %}
{{- m.content + ' [/INST]' }}
{%- elif m.role == 'tool' %}{{ '[RESULT] ' + m.content + '[/RESULT]' }}
{%- elif m.tool_calls %}{{ '[CALLS] ' + m.tool_calls[0].function|tojson + eos_token }}
{%- else %}{{ ' ' + m.content|trim + eos_token }}{% endif %}
{%- endfor %}"""


def mistral(messages, tools):
    """No generation prompt, headings that are plain text, and tools before the last question."""
    yield "<s>", None
    last_question = max(n for n, message in enumerate(messages) if message["role"] == "user")
    for number, message in enumerate(messages):
        role, content = message["role"], message.get("content")
        if role == "user":
            if tools and number == last_question:
                yield f"[TOOLS] {json.dumps(tools)}[/TOOLS]", None
            is_asked = number == len(messages) - 1 and messages[0]["role"] == "system"
            system = messages[0]["content"] + "\n\n" if is_asked else ""
            yield f"[INST] {system}{content} [/INST]", None
        elif role == "tool":
            yield f"[RESULT] {content}[/RESULT]", None
        elif calls := message.get("tool_calls"):
            yield f"[CALLS] {json.dumps(calls[0]['function'])}</s>", number
        elif role == "assistant":
            yield f" {content.strip()}</s>", number


STYLES = {
    "llama": (LLAMA, llama),
    "qwen": (QWEN, qwen),
    "gemma": (GEMMA, gemma),
    "mistral": (MISTRAL, mistral),
}
SPECIAL_TOKENS = [
    *("<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>", "<|eom_id|>", "<|python_tag|>"),
    *("<|im_start|>", "<|im_end|>", "<start_of_turn>", "<end_of_turn>", "[CALLS]"),
]
