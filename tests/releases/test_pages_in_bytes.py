"""A page of a list ends at a number of bytes, and its cursor leads to all the rest."""

from support.issuer import issuer
from support.releasing import Releasing, atlas

from dd_harness.base import room


async def test_each_list_gives_everything_once_in_pages_that_are_bounded(tmp_path, monkeypatch):
    with issuer() as provider:
        async with Releasing(tmp_path, provider).running(atlas) as people:
            for version in (2, 3):
                profile = {"profile_id": "test", "version": version, "agents": {"atlas": "advise"}}
                await people.ready(profile=profile)
                await people.correct()
            whole = {
                path: (await people.do("sue", path))["items"]
                for path in ("/releases", "/evaluations", "/feedback")
            }
            monkeypatch.setattr(room, "MAX_PAGE_BYTES", 100)
            for path, (first, second) in whole.items():
                page = await people.do("sue", path)
                assert page["items"] == [first]
                page = await people.do("sue", f"{path}?cursor={page['next']}")
                assert (page["items"], page["next"]) == ([second], None)
