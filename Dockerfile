# See docs/service.md.
FROM python:3.11-slim
COPY pyproject.toml README.md LICENSE /src/
COPY uqmed /src/uqmed
COPY bundles /src/bundles
RUN pip install --no-cache-dir /src && rm -r /src && useradd --uid 1000 --create-home uqmed
USER 1000
ENV MPLCONFIGDIR=/tmp/matplotlib
ENTRYPOINT ["uqmed"]
CMD ["serve", "mri_t1_t2_bayescap", "--dataset_dir", "/inbox", "--output_dir", "/out"]
