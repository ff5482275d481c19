"""Choose an agent's environment variables, so that its calls reach us and no paid API."""

import os
import re
import sys

# The Agents SDK would upload each chat to OpenAI.
_NO_TRACING = "OPENAI_AGENTS_DISABLE_TRACING"

_PROVIDERS = """AI21 AI_GATEWAY ANTHROPIC AZURE AZURE_AI AZURE_OPENAI CEREBRAS CO COHERE DASHSCOPE
DEEPINFRA DEEPSEEK FIREWORKS FIREWORKS_AI GEMINI GOOGLE GOOGLE_GENERATIVE_AI GROK GROQ HUGGINGFACE
MINIMAX MISTRAL MOONSHOT MOONSHOTAI NEBIUS NVIDIA NVIDIA_NIM OPENROUTER PERPLEXITY PERPLEXITYAI PPLX
REPLICATE SAMBANOVA TOGETHER TOGETHERAI XAI ZAI ZHIPUAI"""
_OTHER_CREDENTIALS = """AFTERWORD_API_KEY AFTERWORD_JUDGE_API_KEY ANTHROPIC_AUTH_TOKEN
ANTHROPIC_CUSTOM_HEADERS AWS_BEARER_TOKEN_BEDROCK AZURE_OPENAI_AD_TOKEN CLAUDE_CODE_OAUTH_TOKEN
CODEX_API_KEY OPENAI_ADMIN_KEY OPENAI_CUSTOM_HEADERS OPENAI_ORG_ID OPENAI_ORGANIZATION
OPENAI_PROJECT_ID REPLICATE_API_TOKEN ANTHROPIC_ADMIN_KEY ANTHROPIC_AWS_API_KEY
ANTHROPIC_ENVIRONMENT_KEY ANTHROPIC_FOUNDRY_API_KEY ANTHROPIC_IDENTITY_TOKEN
ANTHROPIC_IDENTITY_TOKEN_FILE ANTHROPIC_PROFILE ANTHROPIC_WEBHOOK_SIGNING_KEY
ANTHROPIC_WORK_SECRET AFTERWORD_EVAL_API_KEY"""
_WITHHELD = {*(f"{name}_API_KEY" for name in _PROVIDERS.split()), *_OTHER_CREDENTIALS.split()}

# A provider's keys, and the variables from which its clients read a URL that has no /v1.
_ANTHROPIC_KEYS = "ANTHROPIC_(API_KEY|AUTH_TOKEN)"
_REDIRECTED = {
    _ANTHROPIC_KEYS: "ANTHROPIC_BASE_URL ANTHROPIC_API_BASE ANTHROPIC_API_URL",
    "GEMINI_API_KEY|GOOGLE_API_KEY": "GOOGLE_GEMINI_BASE_URL GEMINI_API_BASE",
}
# NAME=$OTHER or NAME="${OTHER}" in a POSIX shell, and set NAME=%OTHER% on Windows.
_PASSED_ON = re.compile(r"""(?<![\w-])[A-Z][A-Z\d_]*=["']?(?:\$\{?|%)(\w+)""")


def command_variables(command: str, base_url: str, api_key: str) -> dict[str, str]:
    """Return our own variables, less the providers' keys that the command does not pass on."""
    withheld = _WITHHELD - set(_PASSED_ON.findall(command))
    variables = {name: value for name, value in os.environ.items() if name not in withheld}
    variables.setdefault(_NO_TRACING, "1")
    for keys, urls in _REDIRECTED.items():
        # Whoever gives the command a key means it to call that provider.
        if not re.search(rf"\b({keys})=", command):
            variables |= dict.fromkeys(urls.split(), base_url.removesuffix("/v1"))
            if keys == _ANTHROPIC_KEYS:
                # With a key here, its client looks for no other among the user's files.
                variables.setdefault("ANTHROPIC_API_KEY", api_key)
    unproxied = variables.get("no_proxy", variables.get("NO_PROXY"))
    return variables | {
        "OPENAI_API_KEY": api_key,
        "PYTHONUNBUFFERED": "1",  # or one that is killed has printed nothing
        **dict.fromkeys(["OPENAI_BASE_URL", "OPENAI_API_BASE"], base_url),
        **dict.fromkeys(["no_proxy", "NO_PROXY"], ",".join(filter(None, [unproxied, "127.0.0.1"]))),
    }


def turn_off_tracing() -> None:
    """Keep the Agents SDK in this process from uploading chats, unless the user has asked it to."""
    if _NO_TRACING in os.environ:
        return
    os.environ[_NO_TRACING] = "1"
    # The SDK reads that variable once, which may have been before now.
    tracing = sys.modules.get("agents.tracing")
    if tracing and hasattr(tracing, "get_trace_provider"):
        tracing.get_trace_provider()._env_disabled = True
