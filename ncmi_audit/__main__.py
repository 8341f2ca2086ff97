from ncmi_audit.cli import launch

launch()
