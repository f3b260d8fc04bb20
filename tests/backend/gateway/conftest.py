"""One server with four models, two tenants and two gateway workers."""

import pytest

from support.chats import SCRIPT_FOLDER, set_script
from support.gateway import KEY, OTHER_KEY, anthropic_client, openai_client, write_repository
from support.launcher import SUPPORT_ON_PATH
from support.serving import Server


@pytest.fixture(scope="session")
def gateway_folder(tmp_path_factory):
    return tmp_path_factory.mktemp("gateway")


@pytest.fixture(scope="session")
def gateway(gateway_folder):
    repository = write_repository(gateway_folder)
    environment = SUPPORT_ON_PATH | {
        SCRIPT_FOLDER: str(gateway_folder / "talker"),
        "HEADRACE_API_KEY": f"{KEY},{OTHER_KEY}",
    }
    arguments = repository, "--openai-workers=2", "--", "--model-load-thread-count=5"
    with Server(*arguments, environment=environment, openai=True) as server:
        yield server.with_key(KEY)


@pytest.fixture
def client(gateway):
    with openai_client(gateway.openai) as client:
        yield client


@pytest.fixture
def messages_client(gateway):
    with anthropic_client(gateway.openai) as client:
        yield client


@pytest.fixture
def script(gateway, gateway_folder):
    """Sets what the model `talker` says to the next request that names the processor `recite`."""
    return lambda text: set_script(gateway_folder / "talker", text)
