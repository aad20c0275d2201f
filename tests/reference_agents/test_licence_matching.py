"""The phrasings here are model-labelled. The exhaustive cases come from the SPDX list itself."""

import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dd_agents.licences.matching import mentions
from dd_agents.licences.names import resembling
from dd_agents.licences.table import records

NAMED = {
    "cc by 4": "CC-BY-4.0",
    "CCBY4.0": "CC-BY-4.0",
    "CC\u2011BY\u00a04,0": "CC-BY-4.0",
    "Creative Commons Attribution (CC BY) 4.0": "CC-BY-4.0",
    "Released under a Creative Commons licence (CC BY 4.0) in 2024.": "CC-BY-4.0",
    "Does CC BY 4.0 allow commercial use?": "CC-BY-4.0",
    "Data from MIT, shared under CC-BY 4.0 by 12 authors": "CC-BY-4.0",
    "https://creativecommons.org/licenses/by/4.0/deed.de": "CC-BY-4.0",
    "CC BY 3.0 at Zenodo": "CC-BY-3.0",
    "http://creativecommons.org/licenses/by-sa/3.0/at/legalcode": "CC-BY-SA-3.0-AT",
    "Creative Commons Namensnennung 3.0 Deutschland": "CC-BY-3.0-DE",
    "Attribution-NonCommercial-NoDerivatives 4.0 International": "CC-BY-NC-ND-4.0",
    "cc by-sa-nc v2.5": "CC-BY-NC-SA-2.5",
    "Creative Commons 4.0 BY-NC": "CC-BY-NC-4.0",
    "cc_by_nc_sa_4_0": "CC-BY-NC-SA-4.0",
    "数据采用CC BY 4.0许可": "CC-BY-4.0",
    "GPLv2 or any subsequent version": "GPL-2.0-or-later",
    "We cannot use GPL 3, only Apache 2": "Apache-2.0",
    "L-GPL 2.1": "LGPL-2.1-only",
    "cc0": "CC0-1.0",
    "CC0 1.0 Universal (CC0 1.0) Public Domain Dedication": "CC0-1.0",
    "https://creativecommons.org/publicdomain/zero/1.0/": "CC0-1.0",
    "https://creativecommons.org/publicdomain/mark/1.0/": "CC-PDM-1.0",
    "MIT licence": "MIT",
    "mit": "MIT",
    "an MIT-licensed parser for JSON in Ruby": "MIT",
    "Can I use MIT for my code?": "MIT",
    "https://opensource.org/licenses/MIT": "MIT",
    "MIT No Attribution": "MIT-0",
    "It is not GPL, it is MIT.": "MIT",
    "GPLv3 or later": "GPL-3.0-or-later",
    "gpl2+": "GPL-2.0-or-later",
    "GPL (>= 2)": "GPL-2.0-or-later",
    "GPLv3": "GPL-3.0-only",
    "GPL-3.0": "GPL-3.0",
    "version 2 or later of the GNU GPL": "GPL-2.0-or-later",
    "under the terms of the GNU General Public License as published by the Free Software "
    "Foundation, either version 3 of the License, or (at your option) any later version.": (
        "GPL-3.0-or-later"
    ),
    "GNU Lesser GPL v. 2.1 only": "LGPL-2.1-only",
    "Affero GPL 3": "AGPL-3.0-only",
    "https://www.gnu.org/licenses/agpl-3.0.en.html": "AGPL-3.0-only",
    "Apache 2": "Apache-2.0",
    'Licensed under the Apache License, Version 2.0 (the "License");': "Apache-2.0",
    "http://www.apache.org/licenses/LICENSE-2.0.txt": "Apache-2.0",
    "three-clause BSD": "BSD-3-Clause",
    "BSD (2-clause)": "BSD-2-Clause",
    "new BSD license": "BSD-3-Clause",
    "https://www.mozilla.org/en-US/MPL/2.0/": "MPL-2.0",
    "the Open Database License": "ODbL-1.0",
    "https://opendatacommons.org/licenses/by/1-0/": "ODC-By-1.0",
    "http://www.nationalarchives.gov.uk/doc/open-government-licence/version/3/": "OGL-UK-3.0",
    "MIT OR Apache-2.0": "MIT Apache-2.0",
    "dual: ISC or Apache 2": "ISC Apache-2.0",
    "Code: GPL-2.0-only. Data: CC BY-SA 4.0.": "GPL-2.0-only CC-BY-SA-4.0",
    "Code is Apache 2.0, data is CC0": "Apache-2.0 CC0-1.0",
}
DOUBTFUL = {
    "BSD": "BSD-2-Clause BSD-3-Clause",
    "GPL": "GPL-2.0-only GPL-3.0-or-later",
    "the Apache licence": "Apache-1.1 Apache-2.0",
    "CC BY": "CC-BY-3.0 CC-BY-4.0",
    "CC BY-NC": "CC-BY-NC-4.0",
    "Creative Commons": "CC0-1.0 CC-BY-4.0",
    "CC BY 5": "CC-BY-4.0",
    "CC NC 4.0": "CC-BY-NC-4.0",
    "CC BY-ND-SA 4.0": "",
    "CC BY 3.0 Spain": "CC-BY-3.0",
    "https://creativecommons.org/licenses/by/3.0/it/": "CC-BY-3.0",
    "CC BY 4.0 NC": "CC-BY-4.0 CC-BY-NC-4.0",
    "CC BY 4.0, but not for commercial use": "CC-BY-4.0 CC-BY-NC-4.0",
    "CC BY 3.0 or 4.0": "CC-BY-3.0 CC-BY-4.0",
    "GPL 2 or 3": "GPL-2.0-only GPL-3.0-only",
    "GPL 2.1": "GPL-2.0-only",
    "GPL, 3 files": "GPL-2.0-only",
    "CC BY 4.0, commercial use prohibited": "CC-BY-NC-4.0",
    "CC BY 4.0 with no modifications allowed": "CC-BY-ND-4.0",
    "MIT, non-commercial only": "MIT",
    "Apache 3": "Apache-2.0",
    "MIT-like": "MIT",
    "a modified MIT licence": "MIT",
    "public domain": "CC0-1.0 Unlicense",
    "MIT for the code and BSD for the docs": "BSD-3-Clause",
}


def sure_of(text):
    found = mentions(text)
    return None if any(m.doubt for m in found) else [m.ids[0] for m in found]


@pytest.mark.parametrize("text", NAMED)
def test_free_text_gives_the_licences_it_names(text):
    assert sure_of(text) == NAMED[text].split()


@pytest.mark.parametrize("text", DOUBTFUL)
def test_a_doubt_is_reported_with_its_candidates(text):
    doubts = [mention for mention in mentions(text) if mention.doubt]
    assert doubts
    assert {*DOUBTFUL[text].split()} <= {*doubts[0].ids}


@pytest.mark.parametrize(
    "text",
    [
        "FAIR data in NetCDF and JSON, read with Python 2 and curl",
        "written by 4 authors at MIT; please cc the editor",
        "Daten mit Anmerkungen",
        "published by MIT Press",
        "all rights reserved",
        "unlicensed",
        "Is there a FAIR licence for my data?",
        "We don't use MIT",
        "?!",
    ],
)
def test_words_that_only_look_like_licences_are_passed_over(text):
    assert mentions(text) == []


@pytest.mark.parametrize("form", ["{id}", "{lower}", "{reference}", "It is licensed under {id}."])
def test_every_id_on_the_list_gives_itself(form):
    found = {i: sure_of(form.format(**r, lower=i.lower())) for i, r in records().items()}
    assert {i: ids for i, ids in found.items() if ids != [i]} == {}


def test_every_current_name_on_the_list_gives_its_id():
    found = {i: sure_of(r["name"]) for i, r in records().items() if not r["deprecated_id"]}
    assert {i: ids for i, ids in found.items() if ids != [i]} == {}


def test_no_creative_commons_variant_is_taken_for_another():
    for spdx_id in records():
        if parts := re.fullmatch(r"CC-(BY[A-Z-]*)-([\d.]+)-?(\w*)", spdx_id.lower(), re.I):
            url = "https://creativecommons.org/licenses/{}/{}/{}".format(*parts.groups())
            assert sure_of(url) == sure_of(spdx_id.replace("-", " ").replace(".0", "")) == [spdx_id]


def test_a_misspelling_gets_a_suggestion_and_no_answer():
    assert mentions("Apachee 2") == []
    assert resembling("Apachee 2")[0] == "Apache-2.0"


PIECES = [*" ".join([*NAMED, *DOUBTFUL]).split(), "of", "+", "."]


@given(st.lists(st.sampled_from(PIECES) | st.text(max_size=4), max_size=12))
def test_any_text_gives_only_listed_ids_and_its_own_words(pieces):
    for mention in mentions(text := " ".join(pieces)):
        assert mention.text in text
        assert {*mention.ids} <= records().keys()
        assert mention.doubt or len(mention.ids) == 1
