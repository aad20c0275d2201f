from pathlib import Path

from dd_harness.identity.principal import Principal
from dd_sdk.documents import Json


class Projects:
    def __init__(self, directory: Path) -> None: ...

    async def summary_for(self, principal: Principal, project: str) -> Json:
        raise NotImplementedError
