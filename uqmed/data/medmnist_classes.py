"""What the numbers in MedMNIST's files stand for (Yang et al., Sci Data 2023). The files do not say."""

import re

_ORGANS = "bladder|femur-left|femur-right|heart|kidney-left|kidney-right|liver|lung-left|lung-right|pancreas|spleen"
_NAMES = {
    "adrenalmnist3d": "normal|hyperplasia",
    "bloodmnist": "basophil|eosinophil|erythroblast|immature granulocyte|lymphocyte|monocyte|neutrophil|platelet",
    "breastmnist": "malignant|normal or benign",
    "chestmnist": (
        "atelectasis|cardiomegaly|effusion|infiltration|mass|nodule|pneumonia|pneumothorax|consolidation|edema|"
        "emphysema|fibrosis|pleural thickening|hernia"
    ),
    "dermamnist": (
        "actinic keratosis|basal cell carcinoma|benign keratosis|dermatofibroma|melanoma|melanocytic nevus|"
        "vascular lesion"
    ),
    "fracturemnist3d": "buckle|nondisplaced|displaced",
    "nodulemnist3d": "benign|malignant",
    "octmnist": "choroidal neovascularization|diabetic macular edema|drusen|normal",
    "organamnist": _ORGANS,
    "organcmnist": _ORGANS,
    "organsmnist": _ORGANS,
    "organmnist3d": (
        "liver|kidney-right|kidney-left|femur-right|femur-left|bladder|heart|lung-right|lung-left|spleen|pancreas"
    ),
    "pathmnist": (
        "adipose|background|debris|lymphocytes|mucus|smooth muscle|normal mucosa|cancer-associated stroma|"
        "adenocarcinoma epithelium"
    ),
    "pneumoniamnist": "normal|pneumonia",
    "synapsemnist3d": "inhibitory|excitatory",
    "tissuemnist": (
        "collecting duct or connecting tubule|distal convoluted tubule|glomerular endothelium|"
        "interstitial endothelium|leukocyte|podocyte|proximal tubule|thick ascending limb"
    ),
    "vesselmnist3d": "vessel|aneurysm",
}


def official_names(file_stem: str) -> tuple[str, ...]:
    """Of ``dermamnist`` or ``dermamnist_224``. Another file has none."""
    names = _NAMES.get(re.sub(r"_\d+$", "", file_stem.lower()))
    return tuple(names.split("|")) if names else ()
