from tests.support.chat_server import start_server  # noqa: F401
