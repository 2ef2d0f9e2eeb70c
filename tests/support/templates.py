"""Chat templates that are written for the tests, and messages to render with them."""

from tests.support.tiny import CHATML

OWN_FORMAT = (
    "{{ tools | tojson if tools }}{% for m in messages %}{{ m.role }}:{{ m.content }}{% for c in m.tool_calls %}"
    "<<{{ c.function | tojson }}>>{% endfor %}<|im_end|>{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
)

# Like Mistral's: roles must alternate, apart from calls and their results. Like DeepSeek's: arguments must be text.
COUNTS_ROLES = (
    "{% set seen = namespace(count=0) %}{% for m in messages %}{% if m.role != 'tool' and not m.tool_calls %}"
    "{{ raise_exception('Roles must alternate') if m.role != ['user', 'assistant'][seen.count % 2] }}"
    "{% set seen.count = seen.count + 1 %}{% endif %}{% if m.role != 'assistant' %}({{ m.content }}){% else %}"
    "{{ m.content }}{% for c in m.tool_calls %}{{ '[TOOL_CALLS]' + c.function.name + '[ARGS]' + c.function.arguments }}"
    "{% endfor %}{{ eos_token }}{% endif %}{% endfor %}"
)
OPENS_A_THOUGHT = CHATML + "{{ '<think>\\n' if add_generation_prompt }}"


def user(text):
    return {"role": "user", "content": text}


def assistant(text, **more):
    return {"role": "assistant", "content": text, **more}
