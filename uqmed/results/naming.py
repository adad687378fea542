"""Cases under the ids that they have in an output folder."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from uqmed import processes
from uqmed.data import Case
from uqmed.data.identity import Identities
from uqmed.data.pseudonyms import is_pseudonym
from uqmed.datasets.sample import Sample
from uqmed.files import digest_of
from uqmed.progress import tracked
from uqmed.results.folder import Results
from uqmed.results.records import Input


def name_cases(results: Results, cases: Sequence[Case], settings: str) -> list[Case]:
    """``settings`` is text that differs wherever settings would change a result."""
    identities = Identities()
    own = [identities.of(case) for case in tracked(processes.share(cases), "Recognising the inputs")]
    found = [pair for part in processes.gathered(own) for pair in part]
    inputs = [
        Input(name=case.case_id, identity=identity, place=place)
        for case, (identity, place) in zip(cases, found, strict=True)
    ]
    names_patient = [case.person is None and case.patient_id == case.case_id for case in cases]
    case_ids = results.name(inputs, names_patient)
    patients = {case.case_id: new for case, new, names in zip(cases, case_ids, names_patient, strict=True) if names}
    named = []
    for case, case_id, one in zip(cases, case_ids, inputs, strict=True):
        patient_id, earlier = patients.get(case.patient_id, case.patient_id), results.ids.patients.get(case_id)
        if earlier and is_pseudonym(earlier) and is_pseudonym(patient_id):  # pseudonyms.json may have been lost
            patient_id = earlier
        naming = filter(None, [case.prediction_naming or case.naming])
        results.keys[case_id] = digest_of(settings, one.identity, patient_id, case.site, case.group, *naming)
        if case_id != case.case_id:
            path = case.images[0] if isinstance(case.images[0], Path) and not is_pseudonym(case.case_id) else ""
            results.origins[case_id] = {"listed_as": case.case_id, "input": str(path)}
        named.append(replace(case, case_id=case_id, patient_id=patient_id))
    return named


def name_sample(results: Results | None, sample: Sample, fallback: str) -> Sample:
    """For an engine that shows its cases one by one. ``fallback`` is the name of one that has none."""
    given = None if sample.case_id == sample.content else sample.case_id
    if results is None:
        return replace(sample, case_id=given or fallback)
    names_patient = sample.patient_id == given
    (case_id,) = results.name(
        [Input(name=given or fallback, identity=digest_of(sample.content, given))], [names_patient]
    )
    if given and case_id != given:
        results.origins[case_id] = {"listed_as": given}
    return replace(sample, case_id=case_id, patient_id=case_id if names_patient else sample.patient_id)
