"""DICOM in: images, SEG and RTSTRUCT. Importing any module here imports pydicom."""
