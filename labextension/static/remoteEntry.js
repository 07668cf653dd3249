// JupyterLab takes .asc for PGP, and has no setting for that. This gives the suffix to C++.
// It has the form of a module federation container, which JupyterLab loads, and so needs no build.
(() => {
  let shared;

  async function plugin() {
    const [codemirror] = Object.values(shared["@jupyterlab/codemirror"]);
    const { IEditorLanguageRegistry } = (await codemirror.get())();
    return {
      id: "bn3dlab:asc",
      autoStart: true,
      requires: [IEditorLanguageRegistry],
      activate(app, languages) {
        for (const language of languages.getLanguages()) {
          language.extensions = (language.extensions ?? []).filter((suffix) => suffix !== "asc");
        }
        languages.findByName("C++").extensions.push("asc");
      },
    };
  }

  window._JUPYTERLAB ??= {};
  window._JUPYTERLAB.bn3dlab = {
    init(scope) {
      shared = scope;
    },
    async get() {
      const made = await plugin();
      return () => ({ __esModule: true, default: made });
    },
  };
})();
